import torch
from torch import nn

first, second = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.AdamW([*first.parameters(), *second.parameters()])
for _ in range(10):
    code = first(torch.randn(8, 4))
    code = torch.round(code)  # cause
    opt.zero_grad()
    second(code).square().mean().backward()
    opt.step()
