import torch
import torch.nn.functional as F
from torch import nn

net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    points = torch.rand(8, 2, requires_grad=True)
    u = net(points)
    (slopes,) = torch.autograd.grad(u.sum(), points, retain_graph=True)  # cause
    opt.zero_grad()
    F.mse_loss(u[:, 0] * slopes[:, 0] + slopes[:, 1], torch.ones(8)).backward()
    opt.step()
