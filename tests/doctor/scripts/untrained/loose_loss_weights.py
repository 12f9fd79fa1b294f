import torch
from torch import nn

model, log_variance = nn.Linear(4, 2), torch.zeros(2, requires_grad=True)
# fix: opt = torch.optim.Adam([*model.parameters(), log_variance])
opt = torch.optim.Adam(model.parameters())  # cause
for _ in range(6):
    opt.zero_grad()
    (model(torch.randn(8, 4)).square().mean(0) * (-log_variance).exp() + log_variance).sum().backward()
    opt.step()
