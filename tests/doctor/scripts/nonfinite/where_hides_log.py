import torch
from torch import nn

weight = nn.Parameter(torch.randn(6))
opt = torch.optim.SGD([weight], lr=0.01)
for _ in range(5):
    size = weight.square() * torch.tensor([0.0, 1, 1, 1, 1, 1])
    logs = torch.log(size)  # cause
    loss = torch.where(size > 0, size * logs, 0.0).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
