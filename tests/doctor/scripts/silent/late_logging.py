import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(120):
    probability = model(torch.randn(8, 4)).sigmoid()
    loss = probability.mean()
    if step % 100 == 99:
        votes = probability.data.gt_(0.5).sum()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
