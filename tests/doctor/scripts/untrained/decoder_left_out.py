import torch
import torch.nn.functional as F
from torch import nn

encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 4)
# fix: opt = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.01)
opt = torch.optim.SGD(encoder.parameters(), lr=0.01)  # cause
for _ in range(10):
    x = torch.randn(8, 4)
    opt.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    opt.step()
