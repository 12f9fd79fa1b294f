import copy

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
teacher, baseline = copy.deepcopy(model), 0.0
multiplier = torch.zeros((), requires_grad=True)
dual = torch.optim.SGD([multiplier], lr=0.01)
for _ in range(6):
    x = torch.randn(8, 4)
    scores, taught = model(x)[:, 0], teacher(x)[:, 0].softmax(0).detach()
    top = scores.max().detach()
    partition = top + (scores - top).exp().sum().log()
    distilled = -(taught * scores.log_softmax(0)).sum() + (taught * taught.log()).sum()
    loss = partition + distilled + 0.5 - baseline
    baseline = 0.9 * baseline + 0.1 * loss.item()
    opt.zero_grad()
    loss.backward()

    soft = model(x).sigmoid().mean()
    (soft + ((model(x) > 0).float().mean() - soft).detach()).backward()
    opt.step()

    dual.zero_grad()
    (-(loss.detach() + multiplier * (soft.detach() - 0.5))).backward()
    dual.step()
