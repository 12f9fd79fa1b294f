import torch
from torch import nn

generator, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt_g, opt_c = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
for step in range(12):
    for _ in range(2):
        opt_c.zero_grad()
        critic(torch.randn(8, 4)).neg().mean().backward()
        critic(generator(torch.randn(8, 2))).mean().backward()
        opt_c.step()
    opt_g.zero_grad()
    (-critic(generator(torch.randn(8, 2))).mean()).backward()
    if step % 2:
        opt_g.step()
