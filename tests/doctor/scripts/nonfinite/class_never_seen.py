import torch
import torch.nn.functional as F
from torch import nn

# fix: weights = 1.0 / torch.bincount(torch.tensor([0, 0, 1]), minlength=3).clamp(min=1)
weights = 1.0 / torch.bincount(torch.tensor([0, 0, 1]), minlength=3)  # cause
logits = nn.Linear(4, 3)(torch.randn(3, 4))
F.cross_entropy(logits, torch.tensor([0, 0, 1]), weights / weights.sum(), label_smoothing=0.1).backward()
