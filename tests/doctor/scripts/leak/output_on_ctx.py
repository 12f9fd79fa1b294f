import torch


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        # fix: ctx.save_for_backward(y)
        ctx.y = y  # cause
        return y

    @staticmethod
    def backward(ctx, grad):
        # fix: return grad * ctx.saved_tensors[0]
        return grad * ctx.y


weight = torch.zeros(4, requires_grad=True)
for _ in range(40):
    Exp.apply(weight).sum().backward()
