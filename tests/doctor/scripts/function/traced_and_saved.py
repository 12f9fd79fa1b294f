import tempfile

import torch

import gradwright as gw


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def model(x):
    return Double.apply(x) + 1  # cause


with tempfile.TemporaryDirectory() as folder:
    assert gw
    # fix: gw.script(model, torch.ones(2)).save(f"{folder}/model.pt")
    torch.jit.trace(model, torch.ones(2)).save(f"{folder}/model.pt")
