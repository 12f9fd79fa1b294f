import torch


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        # fix: ctx.x = x.clone()
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.x


weight = torch.randn(4, requires_grad=True)
for _ in range(3):
    hidden = weight * 2
    squares = Square.apply(hidden)
    hidden += 1  # cause
    (squares + hidden).sum().backward()
