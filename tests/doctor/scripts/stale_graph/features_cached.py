import torch
from torch import nn

backbone, head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), nn.Linear(4, 1)
opt = torch.optim.SGD(head.parameters(), lr=0.01)
features = [backbone(chunk) for chunk in torch.randn(80, 4).split(8)]  # cause
for _ in range(2):
    for batch in features:
        opt.zero_grad()
        head(batch).square().mean().backward()
        opt.step()
