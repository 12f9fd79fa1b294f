import torch

weight, scratch = torch.randn(4, requires_grad=True), torch.zeros(4)
for _ in range(3):
    loss = 0
    for _ in range(2):
        # fix: scratch = torch.randn(4)
        torch.randn(4, out=scratch)  # cause
        loss = loss + (weight * scratch).sum()
    loss.backward()
