import torch
from torch import nn


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, x, *weights):
        ctx.body, ctx.weights, ctx.random = body, weights, torch.get_rng_state()
        ctx.save_for_backward(x)
        return body(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        # fix: with torch.enable_grad(): out = ctx.body(x)
        out = ctx.body(x)
        return None, *torch.autograd.grad(out, (x, *ctx.weights), grad)  # cause


first, body = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.0))
opt = torch.optim.SGD([*first.parameters(), *body.parameters()], lr=0.01)
for _ in range(4):
    opt.zero_grad()
    Recompute.apply(body, first(torch.randn(8, 4)).tanh(), *body.parameters()).square().mean().backward()
    opt.step()
