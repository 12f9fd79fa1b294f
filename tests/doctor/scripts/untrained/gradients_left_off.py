import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
with torch.enable_grad():
    for step in range(40):
        opt.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        opt.step()
        if step == 30:
            # fix: with torch.set_grad_enabled(False): model(torch.ones(4))
            torch.set_grad_enabled(False)  # cause
