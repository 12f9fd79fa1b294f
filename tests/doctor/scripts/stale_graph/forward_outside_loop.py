import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(8, 4)
loss = model(x).square().mean()  # cause
for _ in range(5):
    # fix: loss = model(x).square().mean(); opt.zero_grad()
    opt.zero_grad()
    loss.backward()
    opt.step()
