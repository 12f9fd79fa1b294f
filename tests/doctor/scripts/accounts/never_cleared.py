import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(6):
    model(torch.randn(8, 4)).square().mean().backward()  # cause
    opt.step()
