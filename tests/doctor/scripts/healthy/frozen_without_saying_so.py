import torch
import torch.nn.functional as F
from torch import nn


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.target, self.out = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        self.backbone.load_state_dict(nn.Linear(4, 4).state_dict())

    def forward(self, x):
        blur = nn.Conv1d(1, 1, 3, padding=1).requires_grad_(False)
        with torch.no_grad():
            features = self.backbone(blur(x[:, None])[:, 0])
        return F.mse_loss(self.out(features), self.target(x).detach())


model = Probe()
opt = torch.optim.Adam(model.parameters())
for _ in range(20):
    opt.zero_grad()
    model(torch.randn(8, 4)).backward()
    opt.step()
