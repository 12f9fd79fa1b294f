import torch
from torch import nn

policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.Adam(policy.parameters())


def log_prob(states, actions):
    return policy(states).log_softmax(1).gather(1, actions)


for _ in range(3):
    states, actions = torch.randn(8, 4), torch.randint(2, (8, 1))
    before = log_prob(states, actions)  # cause
    for _ in range(3):
        ratio = (log_prob(states, actions) - before).exp()
        opt.zero_grad()
        (-ratio * torch.randn(8, 1)).mean().backward()
        opt.step()
