import torch
from torch import nn


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad


layer = nn.Linear(4, 1)
opt = torch.optim.SGD(layer.parameters(), lr=0.01)
for _ in range(10):
    out = Sign.forward(None, layer(torch.randn(8, 4)))  # cause
    opt.zero_grad()
    out.mean().backward()
    opt.step()
