import copy

import torch
from torch import nn

template = nn.Linear(4, 1)
model = copy.deepcopy(template)
# fix: opt = torch.optim.SGD(model.parameters(), lr=0.01)
opt = torch.optim.SGD(template.parameters(), lr=0.01)  # cause
for _ in range(10):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
