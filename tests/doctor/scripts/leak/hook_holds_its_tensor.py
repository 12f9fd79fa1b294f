import torch
from torch import nn

model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def step():
    hidden = model(torch.randn(8, 4))
    out = hidden.tanh()
    # fix: size = out.detach().abs(); hidden.register_hook(lambda grad: grad * size)
    hidden.register_hook(lambda grad: grad * out.abs())  # cause
    opt.zero_grad()
    out.sum().backward()
    opt.step()


for _ in range(40):
    step()
