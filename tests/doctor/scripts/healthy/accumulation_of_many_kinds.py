import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for index in range(1, 25):
    (model(torch.randn(8, 4)).square().mean() / 3).backward()
    model(torch.ones(2, 4)).abs().mean().backward()
    if index % 3 == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()

decayed = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(8):
    model(torch.randn(8, 4)).square().mean().backward()
    decayed.step()
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)
