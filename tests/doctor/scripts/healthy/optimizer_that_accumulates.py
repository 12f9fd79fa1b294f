import torch
from torch import nn


class EveryFourth(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for parameter in self.param_groups[0]["params"] if self.calls % 4 == 0 else ():
            parameter -= 0.01 * parameter.grad
            parameter.grad = None


model = nn.Linear(4, 1)
opt = EveryFourth(model.parameters())
for _ in range(16):
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
