import torch
from torch import nn

model = nn.Linear(4, 1)
optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}


def update(p):
    # fix: optimizers[p].step(); optimizers[p].zero_grad()
    optimizers[p].step()  # cause


for p in model.parameters():
    p.register_post_accumulate_grad_hook(update)
for _ in range(6):
    model(torch.randn(8, 4)).square().mean().backward()
