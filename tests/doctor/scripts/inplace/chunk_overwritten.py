import torch
from torch import nn

layer = nn.Linear(4, 8)
for _ in range(3):
    value, gate = layer(torch.randn(2, 4)).chunk(2, dim=1)
    gate = gate.sigmoid_()  # cause
    (value * gate).sum().backward()
