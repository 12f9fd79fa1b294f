import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
for _ in range(40):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
    for name, p in model.named_parameters():
        shadow[name] = 0.9 * shadow[name] + 0.1 * p  # cause
