import torch
from torch import nn

table = nn.Embedding(10, 4)
opt = torch.optim.SGD(table.parameters(), lr=0.1)
for _ in range(3):
    position, loss = torch.zeros(2, dtype=torch.long), 0
    for _ in range(4):
        loss = loss + table(position).square().sum()
        position += 1  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
