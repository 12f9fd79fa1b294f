import torch
from torch import nn

body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for _ in range(6):
    body.zero_grad()  # cause
    head(body(torch.randn(8, 4))).square().mean().backward()
    opt.step()
