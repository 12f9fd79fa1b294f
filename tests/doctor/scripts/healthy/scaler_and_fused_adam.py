import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
for _ in range(20):
    with torch.autocast("cpu", torch.float16):
        loss = (model(torch.randn(8, 4)).sigmoid() + 0.1).log().mean()
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
