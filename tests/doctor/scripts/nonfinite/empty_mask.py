import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    errors, positive = model(torch.randn(8, 4)).square().squeeze(1), torch.arange(8) < 20 - step
    loss = (errors * positive).sum() / positive.sum()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
