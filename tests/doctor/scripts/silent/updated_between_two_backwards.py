import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
for _ in range(3):
    out = model(torch.randn(8, 4))
    # fix: for loss in (out.mean() + out.square().mean(),):
    for loss in (out.mean(), out.square().mean()):
        model.zero_grad()
        loss.backward(retain_graph=True)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-0.1)  # cause
