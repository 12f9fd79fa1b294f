import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for index in range(1, 17):
    # fix: index % 4 == 1 and opt.zero_grad()
    opt.zero_grad()  # cause
    (model(torch.randn(8, 4)).square().mean() / 4).backward()
    if index % 4 == 0:
        opt.step()
