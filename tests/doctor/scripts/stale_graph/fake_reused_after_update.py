import torch
from torch import nn

maker, critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), nn.Linear(2, 1)
maker_opt = torch.optim.Adam(maker.parameters())
critic_opt = torch.optim.Adam(critic.parameters())
for _ in range(6):
    fake = maker(torch.randn(4, 3))
    maker_opt.zero_grad()
    (-critic(fake).mean()).backward()
    maker_opt.step()
    loss = critic(fake).square().mean()  # cause
    critic_opt.zero_grad()
    loss.backward()
    critic_opt.step()
