import torch
from torch import nn
from torch.nn.functional import mse_loss

model, student = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), nn.Linear(4, 4)
optimiser = torch.optim.Adam([*model.parameters(), *student.parameters()])
for _ in range(8):
    x = torch.randn(8, 4, requires_grad=True)
    y = model(x)
    (saliency,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    optimiser.zero_grad()
    (mse_loss(y, torch.randn(8, 1)) + mse_loss(student(x), saliency)).backward()
    optimiser.step()
