import torch
import torch.nn.functional as F
from torch import nn


def rounded(x):
    return (64 * x + torch.rand_like(x)).floor() / 64


class LowPrecision(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return rounded(x.tanh())

    @staticmethod
    def backward(ctx, grad):
        x, grad = ctx.saved_tensors[0].detach().requires_grad_(), rounded(64 * grad) / 64
        with torch.enable_grad():
            out = x.tanh()
        return rounded(64 * torch.autograd.grad(out, x, grad)[0]) / 64


class Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.seed = int(torch.randint(1000, ()))
        ctx.save_for_backward(x)
        with torch.random.fork_rng():
            torch.manual_seed(ctx.seed)
            return F.dropout(x.sin())

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(ctx.seed)
            return torch.autograd.grad(F.dropout(x.sin()), x, grad)


model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(4):
    opt.zero_grad()
    Seeded.apply(LowPrecision.apply(model(torch.randn(8, 4)))).square().mean().backward()
    opt.step()
