"""A metric-learning script with two bugs that PyTorch says nothing about. Run it as:

gradwright doctor --html report.html examples/doctor/train.py
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(3)
labels = torch.randint(8, (2000,))
items = torch.randn(8, 16)[labels] + 0.5 * torch.randn(2000, 16)
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)


def pair_loss(left, right, same):
    distance = (left - right).square().sum(1).sqrt()
    return torch.where(same, distance, F.relu(1 - distance)).square().mean()


total = 0
for _ in range(120):
    i, j = torch.randint(len(items), (2, 32))
    loss = pair_loss(net(items[i]), net(items[j]), labels[i] == labels[j])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss
print(f"mean loss {total / 120:.3f}")
