import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

layer = nn.Linear(4, 4, bias=False)
opt = torch.optim.SGD(layer.parameters(), lr=0.01)


def block(x):
    return layer(x).square().sqrt()  # cause


for _ in range(3):
    opt.zero_grad()
    checkpoint(block, torch.zeros(2, 4, requires_grad=True), use_reentrant=True).sum().backward()
    opt.step()
