import torch
from torch import nn

policy = nn.Linear(4, 3)
opt = torch.optim.SGD(policy.parameters(), lr=0.01)
for step in range(20):
    seen = torch.rand(8, 4) * (step != 10)
    state = seen / seen.max()  # cause
    choice = torch.distributions.Categorical(logits=policy(state), validate_args=True)
    opt.zero_grad()
    choice.entropy().mean().backward()
    opt.step()
