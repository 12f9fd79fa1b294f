import copy

import torch
import torch.nn.functional as F
from torch import nn

online = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
target, twin = copy.deepcopy(online), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
twin.load_state_dict(online.state_dict())
opt, memory = torch.optim.Adam(online.parameters()), []
for step in range(60):
    memory.append((torch.randn(8, 4), torch.randn(8)))
    state, reward = memory[step // 2]
    goal = reward + 0.9 * torch.minimum(target(state), twin(state)).max(1).values
    opt.zero_grad()
    F.smooth_l1_loss(online(state).gather(1, online(state).argmax(1, True)).squeeze(1), goal).backward()
    opt.step()
    if step % 25 == 24:
        target.load_state_dict(online.state_dict())
