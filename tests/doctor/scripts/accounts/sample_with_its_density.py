import torch
import torch.nn.functional as F
from torch import nn

encoder, decoder = nn.Linear(4, 4), nn.Linear(2, 4)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
prior = torch.distributions.Normal(0.0, 1.0)
for _ in range(4):
    x = torch.randn(8, 4)
    mean, spread = encoder(x).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, spread.exp())
    code = posterior.sample()  # cause
    divergence = (posterior.log_prob(code) - prior.log_prob(code)).mean()
    opt.zero_grad()
    (F.mse_loss(decoder(code), x) + 0.1 * divergence).backward()
    opt.step()
