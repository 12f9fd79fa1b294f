import torch
from torch import nn

model = nn.Sequential(
    nn.Linear(4, 4),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Linear(4, 4),
    nn.Sigmoid(),
    nn.LeakyReLU(0.2, inplace=True),  # cause
)
model(torch.randn(8, 4)).sum().backward()
