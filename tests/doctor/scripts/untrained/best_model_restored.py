import copy

import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)  # cause
best = copy.deepcopy(model)
for step in range(60):
    if step == 40:
        # fix: model.load_state_dict(best.state_dict())
        model = best
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
