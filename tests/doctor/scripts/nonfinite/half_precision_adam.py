import torch
from torch import nn

table = nn.Embedding(10, 4).half()
# fix: opt = torch.optim.Adam(table.parameters(), eps=1e-4)
opt = torch.optim.Adam(table.parameters())  # cause
for _ in range(5):
    opt.zero_grad()
    table(torch.randint(10, (3,))).float().square().mean().backward()
    opt.step()
