import torch
from torch import nn

trunk, left, right = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.SGD(nn.ModuleList([trunk, left, right]).parameters(), lr=0.01)
for _ in range(5):
    features = trunk(torch.randn(8, 4))
    first, second = left(features).square().mean(), right(features).square().mean()
    opt.zero_grad()
    first.backward()  # cause
    second.backward()
    opt.step()
