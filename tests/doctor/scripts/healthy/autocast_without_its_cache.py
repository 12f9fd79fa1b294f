import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=False):
    for _ in range(5):
        opt.zero_grad()
        model(torch.randn(8, 4)).float().square().mean().backward()
        opt.step()
for _ in range(5):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        opt.zero_grad()
        model(torch.randn(8, 4)).float().square().mean().backward()
        opt.step()

weight = nn.Parameter(torch.randn(2, 2))
flat, fused = weight.view(-1), torch.optim.SGD([weight], lr=0.1, fused=True)
for _ in range(5):
    fused.zero_grad()
    (torch.randn(8, 4) @ flat).square().mean().backward()
    fused.step()
