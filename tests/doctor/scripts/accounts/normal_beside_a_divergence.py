import torch
import torch.nn.functional as F
from torch import nn

encoder, decoder = nn.Linear(4, 4), nn.Linear(2, 4)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(4):
    x = torch.randn(8, 4)
    mean, spread = encoder(x).chunk(2, 1)
    # fix: code = mean + spread.exp() * torch.randn_like(mean)
    code = torch.normal(mean, spread.exp())  # cause
    opt.zero_grad()
    (F.mse_loss(decoder(code), x) + (mean**2 + (2 * spread).exp() - 2 * spread).mean()).backward()
    opt.step()
