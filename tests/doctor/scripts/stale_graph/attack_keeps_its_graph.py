import torch
from torch import nn

model = nn.Linear(4, 1)
x = torch.randn(8, 4, requires_grad=True)
for _ in range(4):
    x.retain_grad()
    model(x).square().mean().backward()
    x = (x + 0.01 * x.grad.sign()).clamp(-2, 2)  # cause
