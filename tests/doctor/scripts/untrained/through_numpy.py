import numpy as np
import torch
from torch import nn

first, second = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)


def squash(x):
    # fix: return x.tanh()
    array = x.detach().numpy()  # cause
    return torch.from_numpy(np.tanh(array))


for _ in range(10):
    opt.zero_grad()
    second(squash(first(torch.randn(8, 4)))).square().mean().backward()
    opt.step()
