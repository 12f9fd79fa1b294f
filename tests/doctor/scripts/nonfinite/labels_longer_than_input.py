import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 6)
scores = model(torch.randn(3, 2, 4)).log_softmax(2)
F.ctc_loss(scores, torch.tensor([[1, 2, 3, 4], [1, 2, 0, 0]]), [3, 3], [4, 2]).backward()  # cause
