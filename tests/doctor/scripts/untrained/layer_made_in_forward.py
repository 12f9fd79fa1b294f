import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # fix: self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        # fix: head = self.head
        head = nn.Linear(4, 1)  # cause
        return head(self.body(x))


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
