import torch


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    # fix: # differentiable
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):  # cause
        return 3 * grad * ctx.saved_tensors[0] ** 2


x = torch.randn(4, requires_grad=True)
(slope,) = torch.autograd.grad(Cube.apply(x).square().sum(), x, create_graph=True)
slope.sum().backward()
