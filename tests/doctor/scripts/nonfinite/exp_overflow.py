import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters())
for step in range(30):
    margin = model(torch.randn(8, 4) * 1.5**step)
    # fix: loss = nn.functional.softplus(-margin).mean()
    loss = torch.log(1 + torch.exp(-margin)).mean()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
