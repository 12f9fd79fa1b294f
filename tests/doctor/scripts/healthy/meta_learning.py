import torch
from torch import nn
from torch.func import functional_call

model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(16):
    losses = []
    for _ in range(14):
        fast, x = dict(model.named_parameters()), torch.randn(4, 1)
        grads = torch.autograd.grad(functional_call(model, fast, x).square().mean(), fast.values(), create_graph=True)
        fast = {name: p - 0.1 * grad for (name, p), grad in zip(fast.items(), grads, strict=True)}
        losses.append(functional_call(model, fast, x).square().mean())
    opt.zero_grad()
    torch.stack(losses).mean().backward()
    opt.step()
