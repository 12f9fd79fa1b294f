import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

model = nn.Sequential(
    parametrizations.spectral_norm(nn.Linear(4, 4)),
    nn.utils.spectral_norm(nn.Linear(4, 4)),
    nn.InstanceNorm1d(3, track_running_stats=True),
    nn.RReLU(),
    nn.LazyLinear(4),
    prune.l1_unstructured(nn.Linear(4, 1), "weight", 0.5),
)
opt = torch.optim.Adam(model.parameters())
for _ in range(30):
    opt.zero_grad()
    (model(torch.randn(8, 3, 4)).mean() - model(torch.randn(8, 3, 4)).square().mean()).backward()
    opt.step()
