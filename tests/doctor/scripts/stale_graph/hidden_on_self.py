import torch
from torch import nn


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=True)
        self.out = nn.Linear(8, 1)
        self.hidden = None

    def forward(self, x):
        y, self.hidden = self.lstm(x, self.hidden)  # cause
        return self.out(y)


model = Cell()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(6):
    loss = model(torch.randn(2, 5, 3)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
