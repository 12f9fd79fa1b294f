import torch

weight, bias = torch.randn(4, requires_grad=True), torch.zeros((), requires_grad=True)
for _ in range(30):
    x = torch.randn(8, 4)
    (x @ weight + bias).square().mean().backward()
    with torch.no_grad():
        for p in (weight, bias):
            p -= 0.1 * p.grad
            p.grad.zero_()
for _ in range(30):
    (grad,) = torch.autograd.grad(weight.square().sum(), weight)
    weight = (weight - 0.1 * grad).detach().requires_grad_()
