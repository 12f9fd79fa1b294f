"""Trains any classifier on scikit-learn's digits. As a program, it goes on training a shipped file.

python training.py MODEL.pt EPOCHS
"""

import sys

import torch
from sklearn.datasets import load_digits

import gradwright as gw

BATCH = 64


def digits():
    """Training and test sets: 1,400 and 397 images of 8 x 8 pixels."""
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(pixels[part].float() / 16, labels[part]) for part in order.split(1400)]


def loss_of(model, pixels, labels):
    return torch.nn.functional.cross_entropy(model(pixels), labels)


def train(model, epochs):
    """Returns the accuracy on the test set."""
    (pixels, labels), (test_pixels, test_labels) = digits()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            loss_of(model, pixels[batch], labels[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        return (model(test_pixels).argmax(1) == test_labels).float().mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    path, epochs = sys.argv[1], int(sys.argv[2])
    model = gw.load(path)
    print(f"   accuracy as loaded: {train(model, 0):.1%}")
    print(f"   accuracy after {epochs} more epochs: {train(model, epochs):.1%}")
    gw.save(model, path)
