"""A loop over the chunks of a tensor leaves its size free in a graph, if the loop treats each row on its own."""

import math

import onnxruntime
import pytest
import torch
from support import assert_equal
from torch import nn

import gradwright as gw


class Chunked(nn.Module):
    def __init__(self, layer, dim=0, way="chunk"):
        super().__init__()
        self.layer, self.dim, self.way = layer, dim, way

    def forward(self, x):
        count = math.ceil(x.size(self.dim) / 4)
        parts = x.chunk(count, self.dim) if self.way == "chunk" else x.split(4, self.dim)
        return torch.cat([self.layer(part) for part in parts], self.dim)


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale(x)


def norm():
    layer = nn.BatchNorm1d(6)
    layer(torch.randn(8, 6) * 3 + 1)
    return layer


def feed_forward():
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 5), nn.GELU(), nn.Dropout(), nn.Softmax(-1))


@pytest.mark.parametrize("rows", [3, 11])
@pytest.mark.parametrize(
    ("layer", "way", "front"), [(norm, "chunk", ()), (feed_forward, "split", (2,))], ids=["ghost norm", "feed forward"]
)
def test_any_number_of_rows_is_served(tmp_path, layer, way, front, rows):
    model, example = Chunked(layer(), len(front), way).eval(), torch.randn(*front, rows, 6)
    gw.ship(model, (example,), tmp_path / "model.pt2")
    gw.ship(model, (example,), tmp_path / "model.onnx")
    loaded, session = gw.load(tmp_path / "model.pt2"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in (torch.randn(*front, 2, 6), torch.randn(*front, 30, 6)):
        grads = [torch.autograd.grad(each(x).square().sum(), list(each.parameters())) for each in (loaded, model)]
        assert_equal((loaded(x), grads[0]), (model(x), grads[1]), rtol=1e-4, atol=1e-5)
        (output,) = session.run(None, {"x": x.numpy()})
        assert_equal(torch.from_numpy(output), model(x).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [nn.Softmax(0), nn.BatchNorm1d(6, track_running_stats=False), Scaled(len), Scaled(lambda x: x.mean(0))],
    ids=["softmax", "statistics", "length", "mean"],
)
def test_a_loop_that_mixes_rows_is_right_or_raises(tmp_path, layer):
    model = Chunked(layer).eval()
    gw.ship(model, (example := torch.randn(3, 6, requires_grad=True),), tmp_path / "model.pt2")
    loaded = gw.load(tmp_path / "model.pt2")
    assert_equal(loaded(example), model(example), rtol=1e-4, atol=1e-5)
    with pytest.raises((RuntimeError, AssertionError)):
        loaded(torch.randn(12, 6))
