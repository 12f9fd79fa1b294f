import torch
from torch import nn

targets = torch.randn(64, 1)  # cause
# fix: pass
targets[::7] = torch.nan  # cause
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for y in targets.split(8):
    errors = (model(torch.randn(8, 4)) - y) ** 2
    opt.zero_grad()
    errors[~y.isnan()].mean().backward()
    opt.step()
