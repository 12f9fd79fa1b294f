import torch
import torch.nn.functional as F
from torch import nn


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.codes = nn.Linear(4, 2), nn.Linear(2, 4), nn.Embedding(6, 2)

    def forward(self, x):
        z = self.encoder(x)
        nearest = torch.cdist(z, self.codes.weight).argmin(1)
        picked = self.codes(nearest)
        self.codes.weight.data[nearest] = 0.9 * picked.data + 0.1 * z.data
        return F.mse_loss(self.decoder(z + (picked - z).detach()), x) + F.mse_loss(z, picked.detach())


model = Quantiser()
opt = torch.optim.Adam(model.parameters())
for _ in range(30):
    opt.zero_grad()
    model(torch.randn(8, 4)).backward()
    opt.step()
