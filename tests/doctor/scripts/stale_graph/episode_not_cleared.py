import torch
from torch import nn

policy = nn.Linear(4, 2)
opt = torch.optim.Adam(policy.parameters())
chosen = []


def act(state):
    choice = torch.distributions.Categorical(logits=policy(state))
    chosen.append(choice.log_prob(choice.sample()))  # cause


for _ in range(4):
    for _ in range(5):
        act(torch.randn(4))
    opt.zero_grad()
    torch.stack(chosen).mean().backward()
    # fix: opt.step(); chosen.clear()
    opt.step()
