import torch
from torch import nn

encoder, decoder = nn.Linear(4, 4), nn.Linear(2, 4)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
prior = torch.distributions.Normal(0.0, 1.0)
critic = nn.Linear(2, 1)
opt.add_param_group({"params": critic.parameters()})
for step in range(8):
    x = torch.randn(8, 4)
    mean, spread = encoder(x).chunk(2, 1)
    policy = torch.distributions.Normal(mean, spread.exp())
    action = policy.sample()
    cost = (decoder(action) - x).square().sum(1)
    score = policy.log_prob(action).sum(1)
    if step % 2:
        loss = (cost + score * cost.detach()).mean() - 0.01 * policy.entropy().mean()
    else:
        value = critic(action).mean()
        loss = score.mean() * value.item() + (value - cost.mean()).square()
    opt.zero_grad()
    loss.backward()
    opt.step()
