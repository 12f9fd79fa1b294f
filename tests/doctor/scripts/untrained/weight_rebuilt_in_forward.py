import torch
from torch import nn


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scores = nn.Linear(4, 1), nn.Parameter(torch.zeros(4))

    def forward(self, x):
        # fix: gate = self.scores.sigmoid()
        gate = nn.Parameter(self.scores.sigmoid())  # cause
        return self.layer(x * gate)


model = Masked()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
