import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for index in range(1, 65):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = (model(torch.randn(5, 4)).float() - 50).square().mean() / 8
    scaler.scale(loss).backward()
    if index % 8 == 0:
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
