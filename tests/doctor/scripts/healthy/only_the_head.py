import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model[2].parameters(), lr=0.01)
for _ in range(30):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
