import torch
from torch import nn
from torch.nn.functional import mse_loss

encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 4)
optimisers = [torch.optim.Adam(part.parameters()) for part in (encoder, decoder)]
for _ in range(8):
    x = torch.randn(8, 4)
    for optimiser in optimisers:
        optimiser.zero_grad()
    mse_loss(decoder(encoder(x)), x).backward()
    mse_loss(decoder(torch.randn(8, 4)), x).backward()
    for optimiser in optimisers:
        optimiser.step()
