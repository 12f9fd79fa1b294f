import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(4, requires_grad=True)  # cause
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        return self.out(x * self.gain)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
