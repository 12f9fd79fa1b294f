import torch
from torch import nn

model = nn.Linear(4, 1)
optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in model.parameters():
    p.register_post_accumulate_grad_hook(update)
for step in range(1, 10):
    (model(torch.randn(5, 4)) * (step != 7)).square().sum().sqrt().backward()  # cause
