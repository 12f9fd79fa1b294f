import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(4), nn.Linear(4, 1)

    def forward(self, x):
        # fix: x = self.norm(x)
        self.norm(x)  # cause
        return self.out(x)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
