import torch
from torch import nn

drive = nn.Parameter(torch.ones(4))
opt = torch.optim.SGD([drive], lr=0.01)
state = torch.zeros(4)
for _ in range(40):
    state = torch.tanh(state + drive)  # cause
    opt.zero_grad()
    state.square().sum().backward(retain_graph=True)
    opt.step()
