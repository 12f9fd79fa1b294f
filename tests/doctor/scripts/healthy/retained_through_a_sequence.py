import torch
from torch import nn

cell, state = nn.RNNCell(4, 4), torch.zeros(1, 4)
opt = torch.optim.SGD(cell.parameters(), lr=0.01)
for _ in range(30):
    state = cell(torch.randn(1, 4), state)
    state.square().mean().backward(retain_graph=True)
opt.step()
