import copy

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
teacher = copy.deepcopy(model)
for _ in range(4):
    x = torch.randn(8, 4, requires_grad=True)
    out = model(x)
    (slope,) = torch.autograd.grad(out.square().sum(), x, retain_graph=True)
    attacked = F.mse_loss(model(x + 0.1 * slope / slope.norm()), out)
    guided = F.mse_loss(out, slope.sum(1, keepdim=True).detach())

    (taught,) = torch.autograd.grad(teacher(x).sum(), x)
    (own,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)

    fit, spread = out.square().mean(), out.abs().mean()
    sizes = [torch.autograd.grad(term, model[2].weight, retain_graph=True)[0].norm() for term in (fit, spread)]

    cached = out.detach().requires_grad_()
    (passed_back,) = torch.autograd.grad(cached.logsumexp(0), cached)

    opt.zero_grad()
    (attacked + guided + F.mse_loss(own, taught) + sizes[0] / sizes[1] * spread + (out * passed_back).sum()).backward()
    opt.step()
