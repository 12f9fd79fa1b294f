import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
activations = []


def keep(module, inputs, output):
    # fix: activations.append(output.mean().item())
    activations.append(output.detach())  # cause


model[1].register_forward_hook(keep)
for _ in range(40):
    opt.zero_grad()
    model(torch.randn(32, 4)).square().mean().backward()
    opt.step()
