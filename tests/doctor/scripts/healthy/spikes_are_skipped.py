import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters())
for scale in (1, 100) * 8:
    opt.zero_grad()
    model(scale * torch.randn(8, 4)).square().mean().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 50:
        opt.step()
