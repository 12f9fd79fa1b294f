import torch
from torch import nn

# fix: temperature = nn.Parameter(torch.tensor(1.0))
temperature = nn.Parameter(torch.tensor(5.0))
model = nn.Linear(4, 1)
opt = torch.optim.SGD([temperature, *model.parameters()], lr=0.01)
for _ in range(10):
    scale = temperature.clamp(0.1, 2.0)  # cause
    opt.zero_grad()
    (model(torch.randn(8, 4)) * scale).square().mean().backward()
    opt.step()
