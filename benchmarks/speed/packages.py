"""Models that are made of other people's layers, each with a batch."""

import brevitas.nn
import snntorch
import torch
from torch import nn

STEPS, BATCH, CLASSES = 25, 32, 10


class LeakyLayers(nn.Module):
    """Two layers of snnTorch's neurons, with the loop over time in the model."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(64, 128), nn.Linear(128, CLASSES)])
        self.neurons = nn.ModuleList(snntorch.Leaky(beta=0.9) for _ in self.layers)

    def forward(self, frames):
        voltages, total = [neuron.init_leaky() for neuron in self.neurons], 0
        for x in frames:
            for index, (layer, neuron) in enumerate(zip(self.layers, self.neurons, strict=True)):
                x, voltages[index] = neuron(layer(x), voltages[index])
            total = total + x
        return total


def frames_batch():
    return torch.randn(STEPS, BATCH, 64) * 2, torch.randint(CLASSES, (BATCH,))


def four_bit_perceptron():
    def layer(outputs):
        return brevitas.nn.QuantReLU(bit_width=4), brevitas.nn.QuantLinear(256, outputs, weight_bit_width=4)

    model = nn.Sequential(*layer(256), *layer(256), *layer(CLASSES))
    # Its first 300 steps collect statistics, and torch.compile would compile again at each of them.
    with torch.no_grad():
        for _ in range(305):
            model(vector_batch()[0])
    return model


def vector_batch():
    return torch.randn(BATCH, 256), torch.randint(CLASSES, (BATCH,))
