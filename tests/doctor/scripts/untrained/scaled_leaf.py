import torch

# fix: weight = (torch.randn(4) * 0.1).requires_grad_()
weight = torch.randn(4, requires_grad=True) * 0.1  # cause
opt = torch.optim.SGD([weight], lr=0.01)
