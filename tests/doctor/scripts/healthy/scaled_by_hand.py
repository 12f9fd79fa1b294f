import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 1)
opt, scale = torch.optim.SGD(model.parameters(), lr=0.01), 2.0**20
for _ in range(20):
    with torch.autocast("cpu", torch.float16):
        loss = F.mse_loss(model(torch.randn(8, 4)), torch.ones(8, 1))
    opt.zero_grad()
    (loss * scale).backward()
    if all(p.grad.isfinite().all() for p in model.parameters()):
        for p in model.parameters():
            p.grad /= scale
        opt.step()
    else:
        scale /= 2
