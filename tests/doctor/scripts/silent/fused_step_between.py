import torch
from torch import nn

body, head = nn.Linear(4, 4), nn.Linear(4, 1)
body_opt = torch.optim.Adam(body.parameters())
head_opt = torch.optim.Adam(head.parameters(), fused=True)
for _ in range(3):
    code = body(torch.randn(8, 4))
    head_loss, body_loss = head(code.detach()).square().mean(), head(code).mean()
    head_loss.backward()
    # fix: pass
    head_opt.step()  # cause
    # fix: body_loss.backward(); head_opt.step()
    body_loss.backward()
    body_opt.step()
