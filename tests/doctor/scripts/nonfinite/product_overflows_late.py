import torch
from torch import nn

model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(1, 12):
    points = model(torch.randn(8, 4) * (1000 if step == 10 else 1)).half()
    # fix: scores = points.float() @ points.float().T
    scores = points @ points.T  # cause
    opt.zero_grad()
    scores.float().tanh().mul(scores).mean().backward()
    opt.step()
