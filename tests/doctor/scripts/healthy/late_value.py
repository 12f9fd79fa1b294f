import torch
from torch import nn

import gradwright as gw


class Feedback(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, late):
        ctx.late = late
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.late.get(), None


layer, late = nn.Linear(4, 2), gw.Late()
opt = torch.optim.SGD(layer.parameters(), lr=0.01)
for _ in range(30):
    out = Feedback.apply(layer(torch.randn(8, 4)), late)
    late.set(out - 1)
    opt.zero_grad()
    out.sum().backward()
    opt.step()
