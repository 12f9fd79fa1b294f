import torch
from torch import nn

rnn, head = nn.GRUCell(3, 6), nn.Linear(6, 1)
opt = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.1)
state = torch.zeros(2, 6)
for _ in range(5):
    state = rnn(torch.randn(2, 3), state)  # cause
    loss = head(state).square().mean()
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()
