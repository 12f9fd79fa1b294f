import torch
from torch import nn

cell, head = nn.GRUCell(4, 4), nn.Linear(4, 4)
opt = torch.optim.Adam([*cell.parameters(), *head.parameters()])


def unroll(length):
    state, outputs = torch.zeros(1, 4), [torch.ones(1, 4)]
    for _ in range(length):
        state = cell(outputs[-1], state)
        outputs.append(head(state))
    return torch.cat(outputs)


for length in range(2, 30):
    opt.zero_grad()
    unroll(length).square().mean().backward()
    opt.step()
unroll(300)
