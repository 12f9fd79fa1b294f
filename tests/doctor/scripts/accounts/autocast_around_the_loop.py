import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
with torch.autocast("cpu", dtype=torch.bfloat16):  # cause
    for index in range(1, 25):
        model(torch.randn(8, 4)).float().square().mean().backward()
        if index % 6 == 0:
            opt.step()
            opt.zero_grad()
