import torch
from torch import nn

weight = nn.Parameter(torch.ones(4))
opt = torch.optim.SGD([weight], lr=0.01)
for _ in range(40):
    handle = weight.register_hook(lambda grad: grad.clamp(-1, 1))  # cause
    opt.zero_grad()
    weight.square().sum().backward()
    # fix: opt.step(); handle.remove()
    opt.step()
