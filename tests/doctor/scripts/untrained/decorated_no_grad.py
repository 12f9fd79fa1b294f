import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    # fix: # with gradients
    @torch.no_grad()  # cause
    def embed(self, x):
        return self.encoder(x)

    def forward(self, x):
        return self.head(self.embed(x))


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
