import numpy as np
import torch
from torch import nn

model, random = nn.Linear(4, 1), np.random.default_rng(0)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
buffer = np.zeros((8, 4), "float32")
for _ in range(5):
    loss = 0
    for _ in range(2):
        buffer[:] = random.normal(size=(8, 4))  # cause
        x = torch.from_numpy(buffer)
        loss = loss + model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
