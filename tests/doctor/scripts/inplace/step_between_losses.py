import torch
from torch import nn

encoder, head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 1)
encoder_opt = torch.optim.Adam(encoder.parameters(), foreach=True)
head_opt = torch.optim.Adam(head.parameters())
for _ in range(3):
    code = encoder(torch.randn(8, 4))
    size, fit = code.square().mean(), head(code).square().mean()
    size.backward(retain_graph=True)
    # fix: pass
    encoder_opt.step()  # cause
    # fix: fit.backward(); encoder_opt.step()
    fit.backward()
    head_opt.step()
