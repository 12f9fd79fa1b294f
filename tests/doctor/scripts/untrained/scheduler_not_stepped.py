import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
warm_up = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(step / 10, 1))  # cause
for _ in range(30):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    # fix: opt.step(); warm_up.step()
    opt.step()
