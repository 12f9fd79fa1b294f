import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    loss = model(torch.randn(8, 4)).square().mean()
    # fix: pass
    model[1].weight.data.mul_(0.5)  # cause
    opt.zero_grad()
    # fix: loss.backward(); model[1].weight.data.mul_(0.5)
    loss.backward()
    opt.step()
