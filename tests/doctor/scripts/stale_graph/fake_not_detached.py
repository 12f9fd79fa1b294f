import torch
from torch import nn


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.net(x)


maker, critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), Critic()
maker_opt = torch.optim.Adam(maker.parameters())
critic_opt = torch.optim.Adam(critic.parameters())
for _ in range(6):
    fake = maker(torch.randn(4, 3))
    real_score = critic(torch.randn(4, 2)).mean()
    fake_score = critic(fake).mean()  # cause
    critic_opt.zero_grad()
    (fake_score - real_score).backward()
    critic_opt.step()
    maker_opt.zero_grad()
    (-critic(fake).mean()).backward()
    maker_opt.step()
