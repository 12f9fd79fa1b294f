import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    opt.zero_grad()
    (model(torch.randn(8, 4)).square().mean() * (step != 5)).backward()
    for p in model.parameters():
        p.grad = p.grad / p.grad.norm()  # cause
    opt.step()
