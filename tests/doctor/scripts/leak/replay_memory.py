import collections

import torch
from torch import nn

Transition = collections.namedtuple("Transition", "state action")
actor, critic = nn.Linear(4, 2), nn.Linear(6, 1)
opt = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.01)
memory = collections.deque(maxlen=10_000)
for _ in range(40):
    state = torch.randn(4)
    action = actor(state).tanh()
    memory.append(Transition(state, action))  # cause
    opt.zero_grad()
    critic(torch.cat([state, actor(state)])).square().sum().backward()
    opt.step()
