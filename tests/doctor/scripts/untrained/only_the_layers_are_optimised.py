import torch
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * self.net(x)


model = Scaled()
# fix: opt = torch.optim.Adam(model.parameters())
opt = torch.optim.Adam(model.net.parameters())  # cause
for _ in range(6):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
