import torch
from torch import nn

generator, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt_g, opt_c = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
for _ in range(6):
    opt_c.zero_grad()
    (critic(generator(torch.randn(8, 2)).detach()).mean() - critic(torch.randn(8, 4)).mean()).backward()
    opt_c.step()
    opt_c.zero_grad()  # cause
    (-critic(generator(torch.randn(8, 2))).mean()).backward()
    # fix: opt_g.step(); opt_g.zero_grad(); opt_c.zero_grad()
    opt_g.step()
