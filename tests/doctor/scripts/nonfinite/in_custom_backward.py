import torch
from torch import nn


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs().sqrt()

    @staticmethod
    def backward(ctx, grad):  # cause
        (x,) = ctx.saved_tensors
        # fix: return grad * x.sign() / (2 * x.abs().sqrt() + 1e-6)
        return grad * x.sign() / (2 * x.abs().sqrt())


weight = nn.Parameter(torch.tensor([1.0, 0.0]))
opt = torch.optim.SGD([weight], lr=0.01)
for _ in range(3):
    opt.zero_grad()
    Root.apply(weight).sum().backward()
    opt.step()
