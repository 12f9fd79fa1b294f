import torch


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        # fix: ctx.slope = x.cos()
        Sine.slope = x.cos()  # cause
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        # fix: return grad * ctx.slope
        return grad * Sine.slope


weight = torch.randn(4, requires_grad=True)
for _ in range(3):
    Sine.apply(Sine.apply(weight)).sum().backward()
