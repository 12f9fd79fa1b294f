import torch
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(20):
    loss = model(torch.randn(8, 4)).square().sum() / torch.tensor(step % 7)
    if torch.isfinite(loss):
        opt.zero_grad()
        loss.backward()
        opt.step()
