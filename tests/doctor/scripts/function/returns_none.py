import torch
from torch import nn


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):  # cause
        # fix: x, gain = ctx.saved_tensors
        _, gain = ctx.saved_tensors
        # fix: return grad * gain, (grad * x).sum()
        return grad * gain, None  # cause


layer, gain = nn.Linear(4, 1), nn.Parameter(torch.tensor(1.0))
opt = torch.optim.SGD([gain, *layer.parameters()], lr=0.01)
for _ in range(10):
    opt.zero_grad()
    Gain.apply(layer(torch.randn(8, 4)), gain).square().mean().backward()
    opt.step()
