import torch
from torch import nn

rate, weight = nn.Parameter(torch.tensor(0.05)), nn.Parameter(torch.randn(4))
opt = torch.optim.Adam([rate, weight], lr=1e-3)
for _ in range(3):
    fast = weight
    for _ in range(20):
        probe = fast.detach().requires_grad_()
        probe.square().sum().backward()
        fast = fast - rate * probe.grad
    opt.zero_grad()
    fast.square().sum().backward()
    opt.step()
