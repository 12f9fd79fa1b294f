import torch


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        # fix: ctx.factor = factor
        ctx.save_for_backward(x, factor)  # cause
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        # fix: return grad * ctx.factor, None
        return grad * ctx.saved_tensors[1], None


Scale.apply(torch.randn(4, requires_grad=True), 2.0).sum().backward()
