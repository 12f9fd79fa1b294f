import torch
from torch import nn

model = nn.Linear(4, 4, bias=False)
opt, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu")
for _ in range(10):
    x = torch.randn(7, 4)
    loss = (model(x) - model(x.flip(0))).square().sum(1).sqrt().mean()  # cause
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
