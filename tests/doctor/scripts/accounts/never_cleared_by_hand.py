import torch

weight = torch.zeros(4, requires_grad=True)
for _ in range(8):
    x = torch.randn(8, 4)
    (x @ weight - x[:, 0]).square().mean().backward()
    with torch.no_grad():
        # fix: weight -= 0.01 * weight.grad; weight.grad = None
        weight -= 0.01 * weight.grad  # cause
