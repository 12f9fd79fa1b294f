import torch
from torch import nn


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        # fix: return (x > 0).to(x.dtype)
        return x > 0  # cause

    @staticmethod
    def backward(ctx, grad):
        return grad


first, second = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
for _ in range(10):
    opt.zero_grad()
    second(Spike.apply(first(torch.randn(8, 4))).float()).square().mean().backward()
    opt.step()
