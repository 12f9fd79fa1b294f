import torch
from torch import nn


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.synapse = nn.Linear(4, 4)
        self.voltage = torch.zeros(4)

    def forward(self, x):
        self.voltage = 0.9 * self.voltage + self.synapse(x)  # cause
        return torch.sigmoid(self.voltage)


net = nn.Sequential(Neuron(), Neuron())
opt = torch.optim.SGD(net.parameters(), lr=0.01)
for _ in range(6):
    rate = sum(net(torch.randn(2, 4)) for _ in range(5))
    opt.zero_grad()
    rate.mean().backward()
    opt.step()
