import torch
from torch import nn

model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    x = model(torch.randn(8, 4))
    root = x.sqrt()  # cause
    loss = torch.where(x > 0, root, x).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
