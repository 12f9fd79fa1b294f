import torch
from torch import nn

transitions = nn.Parameter(torch.randn(3, 3).fill_diagonal_(-torch.inf))
opt = torch.optim.SGD([transitions], lr=0.01)
for _ in range(20):
    opt.zero_grad()
    (transitions.logsumexp(1).sum() - transitions[0, 1]).backward()
    opt.step()
