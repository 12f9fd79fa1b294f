import numpy as np
import torch
from torch import nn

rows = np.random.default_rng(0).normal(size=(400, 5)).astype("float32")
# fix: pass
rows[333, 4] = np.nan
data = torch.from_numpy(rows)  # cause
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data[:, :4], data[:, 4:]), 8):
    opt.zero_grad()
    (model(x) - y).abs().mean().backward()
    opt.step()
