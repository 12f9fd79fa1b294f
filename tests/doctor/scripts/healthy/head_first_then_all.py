import torch
from torch import nn

body, head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
unused = nn.Linear(4, 4)
opt = torch.optim.AdamW([*body.parameters(), *head.parameters(), *unused.parameters()])
for step in range(60):
    first, second = body(torch.randn(8, 4)), body(torch.randn(8, 4))
    features = (first + second).detach() if step < 40 else first + second
    size = sum(p.norm().item() for p in unused.parameters())
    opt.zero_grad()
    head(features).square().mean().backward()
    opt.step()
