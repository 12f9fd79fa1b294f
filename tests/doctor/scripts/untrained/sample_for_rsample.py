import torch
import torch.nn.functional as F
from torch import nn

encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 4)
opt = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.01)
for _ in range(10):
    x = torch.randn(8, 4)
    # fix: code = torch.distributions.Normal(encoder(x), 1.0).rsample()
    code = torch.distributions.Normal(encoder(x), 1.0).sample()  # cause
    opt.zero_grad()
    F.mse_loss(decoder(code), x).backward()
    opt.step()
