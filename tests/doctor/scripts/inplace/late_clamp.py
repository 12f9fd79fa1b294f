import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(400):
    loss = model(torch.randn(8, 4)).square().mean()
    if step == 350:
        with torch.no_grad():
            # fix: pass
            model[1].weight.clamp_(-0.1, 0.1)  # cause
    opt.zero_grad()
    # fix: loss.backward(); model[1].weight.data.clamp_(-0.1, 0.1)
    loss.backward()
    opt.step()
