import torch
import torch.nn.functional as F
from torch import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.raw = nn.Linear(4, 1), nn.Parameter(torch.zeros(1, 4))

    def forward(self, x):
        # fix: return F.linear(x, F.softplus(self.raw), self.layer.bias)
        self.layer.weight.data = F.softplus(self.raw)  # cause
        return self.layer(x)


model = Tied()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
