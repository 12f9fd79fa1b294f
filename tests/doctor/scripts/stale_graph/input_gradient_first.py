import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    x = torch.randn(8, 4, requires_grad=True)
    clean = model(x).square().mean()
    (slope,) = torch.autograd.grad(clean, x)  # cause
    loss = clean + model(x.detach() + 0.1 * slope.sign()).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
