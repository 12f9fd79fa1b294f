import torch
from torch import nn

policy, critic = nn.Linear(4, 2), nn.Linear(4, 1)
opt = torch.optim.Adam([*policy.parameters(), *critic.parameters()])


def evaluate(states):
    return policy(states).log_softmax(1)[:, 0], critic(states)[:, 0]


for _ in range(2):
    scores, values, states = [], [], torch.randn(4, 2, 4)
    for state in states:
        score, value = evaluate(state)  # cause
        scores.append(score)
        values.append(value)
    old_scores, old_values = torch.cat(scores), torch.cat(values)
    for _ in range(3):
        score, value = evaluate(states.flatten(0, 1))
        opt.zero_grad()
        (-(score - old_scores).exp() * (1 - old_values) + (value - 1).square()).mean().backward()
        opt.step()
