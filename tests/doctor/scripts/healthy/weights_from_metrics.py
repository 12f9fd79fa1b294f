import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 2)
opt = torch.optim.Adam(model.parameters())
for _ in range(6):
    out = model(torch.randn(8, 4))
    size = out.abs().max().item()
    loss = 1.0 - F.cosine_similarity(out, torch.randn(8, 2)).mean() + out.abs().mean() / size + 0.1

    action = torch.normal(out, 1.0)
    density = -(action.detach() - out).square().sum(1) / 2
    opt.zero_grad()
    (loss - (density * -action.square().sum(1)).mean()).backward()
    opt.step()
