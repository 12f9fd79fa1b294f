import torch

weight = torch.randn(4, 4, requires_grad=True)
for _ in range(3):
    # fix: activation = torch.tanh(torch.randn(2, 4) @ weight).clone()
    activation = torch.tanh(torch.randn(2, 4) @ weight)
    column = activation[:, 0]
    column *= 2  # cause
    activation.sum().backward()
