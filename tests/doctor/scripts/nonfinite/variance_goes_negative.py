import torch
from torch import nn

variance = nn.Parameter(torch.tensor(0.3))
opt = torch.optim.SGD([variance], lr=0.1)
for _ in range(20):
    # fix: spread = nn.functional.softplus(variance).sqrt()
    spread = variance.sqrt()  # cause
    opt.zero_grad()
    spread.backward()
    opt.step()
