import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    labels = torch.full((8,), -100 if step == 20 else 1)
    # fix: loss = F.cross_entropy(model(torch.randn(8, 4)), labels, reduction="sum") / max((labels >= 0).sum(), 1)
    loss = F.cross_entropy(model(torch.randn(8, 4)), labels)  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
