import torch
from torch import nn

cell = nn.LSTMCell(4, 4)
opt = torch.optim.SGD(cell.parameters(), lr=0.01)
hidden, memory = torch.zeros(2, 4), torch.zeros(2, 4)
for _ in range(3):
    hidden, memory = cell(torch.randn(2, 4), (hidden, memory))  # cause
    opt.zero_grad()
    hidden.square().mean().backward()
    opt.step()
