import torch
from torch import nn


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.mul_(0.9).add_(0.1 * x.mean(0))  # cause
        return x - x.mean(0)


model = nn.Sequential(nn.Linear(4, 4), Centre())
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(40):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
