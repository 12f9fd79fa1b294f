import torch
from torch import nn

critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(critic.parameters(), lr=0.01)
for _ in range(5):
    x = torch.randn(8, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(critic(x).sum(), x)  # cause
    opt.zero_grad()
    (critic(torch.randn(8, 4)).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
    opt.step()
