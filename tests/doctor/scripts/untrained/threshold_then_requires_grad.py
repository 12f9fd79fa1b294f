import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    x = torch.randn(8, 4)
    # fix: guess = model(x).sigmoid()
    guess = (model(x) > 0).float()  # cause
    loss = F.mse_loss(guess, (x[:, :1] > 0).float()).requires_grad_()
    opt.zero_grad()
    loss.backward()
    opt.step()
