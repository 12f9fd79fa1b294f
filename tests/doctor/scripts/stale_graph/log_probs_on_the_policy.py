import torch
from torch import nn


class Policy(nn.Linear):
    def act(self, state):
        self.chosen.append(self(state).log_softmax(0)[0])  # cause


policy = Policy(4, 2)
policy.chosen = []
opt = torch.optim.Adam(policy.parameters())
for _ in range(4):
    policy.act(torch.randn(4))
    opt.zero_grad()
    torch.stack(policy.chosen).mean().backward()
    # fix: opt.step(); policy.chosen.clear()
    opt.step()
