import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(4):
    out = model(torch.randn(8, 4))
    # fix: smoothness = out.diff(dim=0).abs().mean()
    smoothness = out.diff(dim=0).abs().mean().item()  # cause
    loss = out.square().mean() + 0.1 * smoothness
    opt.zero_grad()
    loss.backward()
    opt.step()
