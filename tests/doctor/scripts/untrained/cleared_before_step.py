import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    model(torch.randn(8, 4)).square().mean().backward()
    # fix: opt.step()
    opt.zero_grad()  # cause
    # fix: opt.zero_grad()
    opt.step()
