import torch


class Reverse(torch.autograd.Function):  # cause
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    # fix: def backward(ctx, grad):
    def backwards(ctx, grad):  # cause
        return -grad


Reverse.apply(torch.randn(4, requires_grad=True)).sum().backward()
