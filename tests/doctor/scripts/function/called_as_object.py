import torch


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


# fix: Double.apply(torch.randn(4, requires_grad=True)).sum().backward()
Double()(torch.randn(4, requires_grad=True)).sum().backward()  # cause
