import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(4):
    # fix: penalty = sum(p.abs().sum() for p in model.parameters())
    penalty = sum(p.data.abs().sum() for p in model.parameters())  # cause
    opt.zero_grad()
    (model(torch.randn(8, 4)).square().mean() + 0.01 * penalty).backward()
    opt.step()
