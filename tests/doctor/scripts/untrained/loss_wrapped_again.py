import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    errors = [model(torch.randn(4)).square().sum() for _ in range(3)]
    # fix: loss = torch.stack(errors).mean()
    loss = torch.tensor(errors, requires_grad=True).mean()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
