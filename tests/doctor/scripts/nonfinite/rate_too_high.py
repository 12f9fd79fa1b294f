import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.5)  # cause
for _ in range(40):
    x = torch.randn(16, 4) * 10
    opt.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    opt.step()
