import torch

weight = torch.randn(4, requires_grad=True)
for _ in range(3):
    weight.square().sum().backward()
    # fix: with torch.no_grad(): weight -= 0.1 * weight.grad
    weight = weight - 0.1 * weight.grad  # cause
