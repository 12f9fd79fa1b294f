import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
# fix: opt = torch.optim.SGD(model.parameters(), lr=0.01)
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)  # cause
for step in range(60):
    if step == 40:
        model.requires_grad_(True)
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
