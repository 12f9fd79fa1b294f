import torch
from torch import nn

trunk, left, right = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.SGD(nn.ModuleList([trunk, left, right]).parameters(), lr=0.01)
seen = {}
trunk.register_forward_hook(lambda module, inputs, output: seen.update(features=output))
for _ in range(30):
    features = trunk(torch.randn(8, 4)).tanh()
    handle = features.register_hook(lambda grad: grad.clamp(-1, 1))
    opt.zero_grad()
    left(features).square().mean().backward(retain_graph=True)
    right(features).square().mean().backward()
    handle.remove()
    opt.step()
