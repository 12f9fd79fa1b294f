import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    # fix: opt.step()
    opt.step  # noqa: B018  # cause
