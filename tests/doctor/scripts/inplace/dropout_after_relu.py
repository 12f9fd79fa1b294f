import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 1)
        self.drop = nn.Dropout(0.5, inplace=True)  # cause

    def forward(self, x):
        hidden = torch.relu(self.first(x))
        return self.second(self.drop(hidden))


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randn(8, 4)).sum().backward()
    opt.step()
