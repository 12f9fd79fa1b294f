import torch
from torch import nn

net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters())
points, corner = nn.Parameter(torch.rand(8, 2)), torch.zeros(2, requires_grad=True)
probe = torch.ones(1, requires_grad=True)
for _ in range(6):
    (slopes,) = torch.autograd.grad(net(points).sum(), points, create_graph=True)
    opt.zero_grad()
    (probe * slopes.square().mean() + net(corner).square()).backward()
    opt.step()
importance = probe.grad
