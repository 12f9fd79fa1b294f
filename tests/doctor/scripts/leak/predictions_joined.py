import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
everything = torch.empty(0, 1)
for _ in range(60):
    everything = torch.cat([everything, model(torch.randn(64, 4))])  # cause
