import torch
from torch import nn

model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    position = torch.randn(8, 3, requires_grad=True)
    energy = model(position)
    (slope,) = torch.autograd.grad(energy.sum(), position)  # cause
    opt.zero_grad()
    (energy.square().mean() + slope.square().mean()).backward()
    opt.step()
