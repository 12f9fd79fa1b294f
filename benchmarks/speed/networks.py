"""The models whose whole training steps are timed, each with a batch."""

import torch
from functions import LearnedStep, StraightThrough, Triangle
from torch import nn

STEPS, BATCH, INPUTS, NEURONS, CLASSES = 100, 16, 32, 64, 10
DECAY, THRESHOLD = 0.9, 1.0


class SpikingNetwork(nn.Module):
    """A recurrent layer of leaky integrate-and-fire neurons. The reset passes no gradient."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(INPUTS, NEURONS), nn.Linear(NEURONS, CLASSES)
        self.recurrent = nn.Parameter(torch.randn(NEURONS, NEURONS) * 0.05)

    def spikes(self, currents):
        voltage, spike, spikes = torch.zeros_like(currents[0]), torch.zeros_like(currents[0]), []
        for current in currents.unbind():
            voltage = DECAY * voltage * (1 - spike.detach()) + current + spike @ self.recurrent
            spike = Triangle.apply(voltage - THRESHOLD)
            spikes.append(spike)
        return torch.stack(spikes)

    def forward(self, x):
        return self.decode(self.spikes(self.encode(x)).mean(0))


class QuantisedLayer(nn.Module):
    """A convolution with binary weights and 4-bit activations."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3) * 0.5)
        self.step = nn.Parameter(torch.full((outputs,), 0.25))
        self.scale = (9 * inputs) ** -0.5

    def forward(self, x):
        x = nn.functional.conv2d(x, StraightThrough.apply(self.weight) * self.scale, padding=1)
        return LearnedStep.apply(x, self.step, 0.0, 15.0)


def convnet():
    layers = [QuantisedLayer(3, 16), nn.AvgPool2d(2), QuantisedLayer(16, 32), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 8 * 8, CLASSES))


def seeded(make):
    torch.manual_seed(0)
    return make()


def spiking_batch():
    return torch.randn(STEPS, BATCH, INPUTS), torch.randint(CLASSES, (BATCH,))


def image_batch():
    return torch.randn(32, 3, 32, 32), torch.randint(CLASSES, (32,))
