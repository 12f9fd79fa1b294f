import torch
from torch import nn

score = nn.Linear(4, 1)
opt = torch.optim.SGD(score.parameters(), lr=0.01)
for step in range(30):
    x, lengths = torch.randn(3, 5, 4), torch.tensor([5, 3, 2 if step < 20 else 0])
    # fix: logits = score(x).squeeze(2).masked_fill(torch.arange(5) >= lengths[:, None], torch.finfo(x.dtype).min)
    logits = score(x).squeeze(2).masked_fill(torch.arange(5) >= lengths[:, None], -torch.inf)
    weights = logits.softmax(1)  # cause
    opt.zero_grad()
    (weights[..., None] * x).sum(1).square().mean().backward()
    opt.step()
