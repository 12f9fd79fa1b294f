import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4, dtype=torch.float64)).float()  # cause
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        return self.out(x + self.shift)


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
