import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(400):
    # fix: opt.zero_grad()
    opt.zero_grad  # noqa: B018  # cause
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
