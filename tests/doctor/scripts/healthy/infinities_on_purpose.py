import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 5)
opt, best = torch.optim.SGD(model.parameters(), lr=0.01), torch.tensor(torch.inf)
labels = torch.tensor([1.0, torch.nan, 0.5, torch.nan])
for _ in range(30):
    allowed = torch.tensor([1.0, 1.0, 0.0, 1.0, 0.0])
    logits = model(torch.randn(4, 4)) + allowed.log()
    known = ~labels.isnan()
    loss = F.cross_entropy(logits, torch.tensor([0, 1, 3, 0])) + F.mse_loss(logits[known, 0], labels[known])
    precision = (torch.zeros(2) / torch.zeros(2)).nan_to_num()
    best = torch.minimum(best, loss.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()
