import torch
from torch import nn

body = nn.Linear(4, 4)
for phase in range(2):
    head = nn.Linear(4, 1)
    opt = torch.optim.Adam([*head.parameters(), *(() if phase else body.parameters())])
    for _ in range(20):
        opt.zero_grad()
        head(body(torch.randn(8, 4))).square().mean().backward()
        opt.step()
