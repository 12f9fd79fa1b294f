import torch
import torch.nn.functional as F

weight = torch.randn(4, requires_grad=True)
for step in range(400):
    gate = torch.sigmoid(weight * torch.randn(4))
    if step > 350:
        # fix: gate = F.relu(gate)
        gate = F.relu(gate, inplace=True)  # cause
    gate.sum().backward()
