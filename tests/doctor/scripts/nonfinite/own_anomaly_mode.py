import torch

torch.autograd.set_detect_anomaly(True)
weight = torch.zeros(3, requires_grad=True)
try:
    weight.square().sqrt().sum().backward()  # cause
finally:
    torch.autograd.set_detect_anomaly(False)
