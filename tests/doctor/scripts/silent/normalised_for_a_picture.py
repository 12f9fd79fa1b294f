import torch
from torch import nn

model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(5):
    image = model(torch.randn(8, 4)).tanh()
    loss = image.mean()
    # fix: pixels = image.detach().numpy().copy()
    pixels = image.detach().numpy()
    pixels *= 255  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
