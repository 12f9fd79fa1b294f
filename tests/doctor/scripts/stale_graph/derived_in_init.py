import torch
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(4))
        self.scale = self.raw.exp()  # cause

    def forward(self, x):
        # fix: return x * self.raw.exp()
        return x * self.scale


model = Scaled()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(4)).square().sum().backward()
    opt.step()
