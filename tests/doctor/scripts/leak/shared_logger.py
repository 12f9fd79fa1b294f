import torch
from torch import nn

model, logged = nn.Linear(4, 1), {"loss": [], "peak": []}
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def log(**values):
    for name, value in values.items():
        logged[name].append(value)  # cause


for _ in range(30):
    out = model(torch.randn(8, 4))
    opt.zero_grad()
    out.square().mean().backward()
    opt.step()
    # fix: log(loss=1.0, peak=out.max().item())
    log(loss=1.0, peak=out.max())
