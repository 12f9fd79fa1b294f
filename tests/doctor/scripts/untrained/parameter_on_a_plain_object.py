import torch
from torch import nn


class Problem:
    def __init__(self):
        self.net, self.rate = nn.Linear(1, 1), nn.Parameter(torch.ones(1))


problem = Problem()
# fix: opt = torch.optim.Adam([*problem.net.parameters(), problem.rate])
opt = torch.optim.Adam(problem.net.parameters())  # cause
for _ in range(6):
    opt.zero_grad()
    (problem.rate * problem.net(torch.rand(8, 1)) - 1).square().mean().backward()
    opt.step()
