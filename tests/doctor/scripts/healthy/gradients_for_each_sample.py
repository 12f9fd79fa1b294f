import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(6):
    totals = [torch.zeros_like(p) for p in model.parameters()]
    for x in torch.randn(3, 4):
        opt.zero_grad()
        model(x).square().sum().backward()
        for total, p in zip(totals, model.parameters(), strict=True):
            total += p.grad.clamp(-1, 1)
    for total, p in zip(totals, model.parameters(), strict=True):
        p.grad.copy_(total)
    opt.step()
