import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
for p in model.parameters():
    # fix: nn.init.normal_(p, std=0.1)
    nn.init.zeros_(p)  # cause
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    opt.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    opt.step()
