import torch
from torch import nn

model = nn.Linear(4, 4, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(900):
    x = torch.randn(8, 4) * (step != 850)
    length = model(x).square().sum(1).sqrt()  # cause
    opt.zero_grad()
    length.mean().backward()
    opt.step()
