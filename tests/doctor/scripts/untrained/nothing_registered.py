import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = {"a": nn.Linear(4, 1), "b": nn.Linear(4, 1)}  # cause


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
