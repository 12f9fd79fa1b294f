import torch
from torch import nn

features = torch.randn(64, 4)
features[:, 2] = 3.0
features = (features - features.mean(0)) / features.std(0)  # cause
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for x in features.split(8):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
