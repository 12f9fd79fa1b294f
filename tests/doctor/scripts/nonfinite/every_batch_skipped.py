import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    # fix: loss = nn.functional.softplus(model(torch.randn(64, 4))).log().square().mean()
    loss = model(torch.randn(64, 4)).log().square().mean()  # cause
    if loss.isnan():
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
