import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    x = torch.randn(8, 4)
    model(x).square().mean().backward()
    nudges = [0.05 * p.grad for p in model.parameters()]
    for p, nudge in zip(model.parameters(), nudges, strict=True):
        p.data.add_(nudge)
    opt.zero_grad()
    model(x).square().mean().backward()
    for p, nudge in zip(model.parameters(), nudges, strict=True):
        p.data.sub_(nudge)
    opt.step()
    opt.zero_grad()
