import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors  # cause
        return 2 * grad * x.clone()


Square.apply(torch.randn(4, requires_grad=True)).sum().backward()
