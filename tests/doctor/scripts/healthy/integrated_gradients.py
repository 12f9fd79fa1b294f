import torch
from torch import nn

model, x = nn.Linear(1, 1).requires_grad_(False), torch.zeros(1, requires_grad=True)
for share in torch.linspace(0.1, 1, 8):
    x.data = share[None]
    model(x).tanh().sum().backward()
attribution = x.grad / 8
