import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
penalty = model.weight.square().sum()  # cause
for _ in range(5):
    # fix: opt.zero_grad(); penalty = model.weight.square().sum()
    opt.zero_grad()
    (model(torch.randn(8, 4)).square().mean() + 0.01 * penalty).backward()
    opt.step()
