"""A small spiking network, written as it would be for eager PyTorch."""

import torch
from torch import nn


class Spike(torch.autograd.Function):
    """A step going forward, and the slope of a fast sigmoid going backward."""

    @staticmethod
    def forward(ctx, voltage, slope):
        ctx.save_for_backward(voltage)
        ctx.slope = slope
        return (voltage > 1).to(voltage.dtype)

    @staticmethod
    def backward(ctx, grad):
        (voltage,) = ctx.saved_tensors
        return grad / (ctx.slope * (voltage - 1).abs() + 1) ** 2, None


class SpikingNet(nn.Module):
    def __init__(self, hidden=128, steps=25):
        super().__init__()
        self.encode, self.decode = nn.Linear(64, hidden), nn.Linear(hidden, 10)
        self.steps = steps

    def forward(self, pixels):
        current = self.encode(pixels)
        voltage, count = torch.zeros_like(current), torch.zeros_like(current)
        for _ in range(self.steps):
            voltage = torch.add(current, voltage, alpha=0.9)
            spikes = Spike.apply(voltage, 5.0)
            voltage = voltage - spikes
            count = count + spikes
        return self.decode(count / self.steps)


def build():
    """For `gradwright ship model.py:build model.pt`."""
    return SpikingNet(), (torch.rand(8, 64),)
