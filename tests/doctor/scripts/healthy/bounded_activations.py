import torch
from torch import nn

model, recent, first = nn.Linear(4, 256), [], []


def keep(module, inputs, output):
    recent.append(output.detach())
    recent[:] = recent[-50:]
    if len(first) < 50:
        first.append(output.detach())


model.register_forward_hook(keep)
for _ in range(40):
    model(torch.randn(8, 4)).mean().backward()
