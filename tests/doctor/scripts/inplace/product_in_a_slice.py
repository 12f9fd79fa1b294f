import torch

gain = torch.ones(3, requires_grad=True)
for _ in range(3):
    points = torch.randn(5, 3) * gain
    # fix: points = torch.cat([points[:, :1] * points[:, 1:2], points[:, 1:]], 1)
    points[:, 0] = points[:, 0] * points[:, 1]  # cause
    points.sum().backward()
