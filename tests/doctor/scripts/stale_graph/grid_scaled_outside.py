import torch
from torch import nn

net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters())
x = torch.rand(8, 1, requires_grad=True) * 3  # cause
for _ in range(3):
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    opt.zero_grad()
    (slope - x.cos()).square().mean().backward()
    opt.step()
