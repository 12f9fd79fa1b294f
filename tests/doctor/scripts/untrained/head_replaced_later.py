import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 10))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(60):
    if step == 40:
        # fix: model[1] = nn.Linear(4, 2); opt = torch.optim.SGD(model.parameters(), lr=0.01)
        model[1] = nn.Linear(4, 2)  # cause
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
