import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
opt = torch.optim.SGD(model.parameters(), lr=0.01)
centre = torch.zeros(4)
for step in range(400):
    out = model(torch.randn(8, 4))
    loss = (out - centre).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step > 350:
        centre = 0.9 * centre + 0.1 * out.mean(0)  # cause
