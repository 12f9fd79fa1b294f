import torch
from torch import nn

# fix: box = nn.Linear(4, 4)(torch.randn(8, 4)).sigmoid().clone()
box = nn.Linear(4, 4)(torch.randn(8, 4)).sigmoid()
box[:, :2] *= 32  # cause
box.sum().backward()
