import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(1, 400):
    score = model(torch.randn(8, 4)) - 200 * (step == 390)
    # fix: gate = score.sigmoid()
    gate = 1 / (1 + (-score).exp())  # cause
    opt.zero_grad()
    gate.mean().backward()
    opt.step()
