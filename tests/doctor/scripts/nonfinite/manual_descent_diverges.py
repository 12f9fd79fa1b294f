import torch

weight = torch.zeros(3, requires_grad=True)
x = torch.randn(32, 3) * 30
for _ in range(60):
    (x @ weight - x[:, 0]).square().mean().backward()
    with torch.no_grad():
        # fix: weight -= 0.0001 * weight.grad
        weight -= 0.1 * weight.grad  # cause
        weight.grad.zero_()
