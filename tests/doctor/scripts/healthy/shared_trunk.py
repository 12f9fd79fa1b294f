import torch
from torch import nn

trunk, left, right = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
opt_trunk, opt_left, opt_right = (torch.optim.SGD(m.parameters(), lr=0.01) for m in (trunk, left, right))
for _ in range(8):
    left(trunk(torch.randn(8, 4))).square().mean().backward()
    opt_left.step()
    right(trunk(torch.randn(8, 4))).square().mean().backward()
    opt_right.step()
    opt_trunk.step()
    for each in (opt_trunk, opt_left, opt_right):
        each.zero_grad()
