import torch


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(min=0), x > 0

    @staticmethod
    # fix: def backward(ctx, grad, _):
    def backward(ctx, grad):  # cause
        return grad


Split.apply(torch.randn(4, requires_grad=True))[0].sum().backward()
