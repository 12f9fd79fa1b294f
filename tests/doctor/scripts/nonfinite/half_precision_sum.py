import torch
from torch import nn

model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=1e-9)
for _ in range(5):
    out = model(torch.randn(64, 4) * 60).half()
    # fix: loss = out.float().square().sum()
    loss = out.square().sum()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
