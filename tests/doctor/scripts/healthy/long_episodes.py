import torch
import torch.nn.functional as F
from torch import nn

policy, world = nn.Linear(4, 2), nn.Linear(4, 4)
policy_opt, world_opt = torch.optim.Adam(policy.parameters()), torch.optim.Adam(world.parameters())
for _ in range(2):
    chosen = []
    for _ in range(120):
        state = torch.randn(4)
        chosen.append(policy(state).log_softmax(0)[0])
        world_opt.zero_grad()
        F.mse_loss(world(state), state).backward()
        world_opt.step()
    policy_opt.zero_grad()
    sum(chosen).backward()
    policy_opt.step()
