import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def validate():
    total = 0
    for _ in range(40):
        total += model(torch.randn(64, 4)).square().mean()  # cause
    return total.item()


for _ in range(2):
    for _ in range(5):
        opt.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        opt.step()
    validate()
