import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def best(count):
    candidates = []
    for _ in range(count):
        candidates.append(model(torch.randn(8, 4)).square().mean())
    return min(candidates)


for step in range(12):
    opt.zero_grad()
    best(1 if step < 4 else 40).backward()
    opt.step()
