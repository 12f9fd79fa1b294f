import torch
from torch import nn

model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(900):
    x = torch.randn(8, 4) * (1000 if step == 850 else 1)
    probabilities = model(x).softmax(1)
    loss = -probabilities.log().mean()  # cause
    opt.zero_grad()
    loss.backward()
    opt.step()
