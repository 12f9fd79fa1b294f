import torch
from torch import nn

first, second = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))
opt = torch.optim.SGD([first, second], lr=0.1)
weight = torch.cat([first, second])  # cause
for _ in range(6):
    # fix: opt.zero_grad(); weight = torch.cat([first, second])
    opt.zero_grad()
    (torch.randn(8, 4) @ weight).square().mean().backward()
    opt.step()
