import torch


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        # fix: return grad * 2, None
        return grad * 2  # cause


Scale.apply(torch.randn(4, requires_grad=True), 2).sum().backward()
