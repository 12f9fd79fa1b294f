import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
total = 0
for _ in range(5):
    # fix: total, loss = 0, model(torch.randn(8, 4)).square().mean()
    loss = model(torch.randn(8, 4)).square().mean()
    total = total + loss  # cause
    opt.zero_grad()
    total.backward()
    opt.step()
