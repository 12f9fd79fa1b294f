import torch
from torch import nn

policy, value = nn.Linear(4, 2), nn.Linear(4, 1)
policy_opt, value_opt = torch.optim.Adam(policy.parameters()), torch.optim.Adam(value.parameters())
chosen = []
for episode in range(16):
    states = torch.randn(5 + 6 * episode, 4)
    for state in states:
        choice = torch.distributions.Categorical(logits=policy(state))
        chosen.append(choice.log_prob(choice.sample()))
    for _ in range(14):
        value_opt.zero_grad()
        value(states).square().mean().backward()
        value_opt.step()
    policy_opt.zero_grad()
    torch.stack(chosen).mean().backward()
    policy_opt.step()
    chosen.clear()
