"""Files with `inline=True`, in OpenVINO as a second engine."""

import math
import sys

import onnx
import pytest
import torch
from onnx_support import assert_like_eager, runner
from support import Clip, Net, Spike, function, rand

import gradwright as gw
from gradwright._cli import main
from gradwright._formats.onnx.graph import every_node
from gradwright._ship.inspect import describe_file


@pytest.fixture(scope="module")
def in_openvino():
    # Its converter isn't needed, and would bring telemetry.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    def open_file(path):
        compiled = openvino.Core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda *tensors: [torch.tensor(y) for y in compiled([x.detach().numpy() for x in tensors]).to_tuple()]

    return open_file


class Arctan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        return (x >= 0).to(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * x).pow(2)) * grad, None


@gw.op
def quantised(x, levels=15.0):
    scale = x.abs().amax() / levels
    return Clip.apply(x / scale).round() * scale + x


def over_time(x):
    voltage, spikes = torch.zeros_like(x[:, 0]), []
    for step in range(4):
        voltage = voltage * 0.9 + x[:, step]
        spikes.append(Arctan.apply(voltage - 0.5, 2.3))
        voltage = voltage * (1 - spikes[-1])
    return torch.stack(spikes, 1)


class Image(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(1, 3, 3, padding=1), torch.nn.BatchNorm2d(3).eval()

    def forward(self, x):
        features = torch.nn.functional.max_pool2d(self.norm(self.convolution(x[None, None])), 2)
        return Spike.apply(features).mean((2, 3)).softmax(1)


def attention(x):
    x = torch.nn.functional.layer_norm(x, [4])
    return Arctan.apply((x @ x.t() / math.sqrt(len(x))).softmax(-1) @ x, 0.3) + torch.nn.functional.softplus(x)


MODELS = {
    "perceptron": Net,
    "clipped gradient": lambda: Net(Clip),
    "op around a Function": lambda: quantised,
    "steps in time": lambda: over_time,
    "convolution": Image,
    "attention": lambda: attention,
    "scans": lambda: lambda x: (Spike.apply(x).cumsum(1), x.std(0), x.topk(2).values),
}


@pytest.mark.parametrize("vjp", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_openvino_equals_eager(ship, in_openvino, name, vjp):
    model = MODELS[name]()
    shipment = ship(model, rand(6, 4), vjp=vjp, inline=True)
    written = onnx.load(shipment.path)
    assert not written.functions and not any(node.domain for node in every_node(written.graph.node))
    assert [entry.domain for entry in written.opset_import] == [""] and not shipment.notes
    run = in_openvino(shipment.path)
    for x in (rand(6, 4), rand(10, 4)):
        assert_like_eager(run, model, x, vjp=vjp)


def test_openvino_checks_the_guards(ship, in_openvino):
    def model(x, y):
        if x.sum() > 100:
            raise ValueError("too large")
        return Spike.apply(x) + y

    run = in_openvino(ship(model, (torch.rand(3), torch.rand(3)), inline=True).path)
    assert_like_eager(run, model, torch.randn(5), torch.rand(5))
    with pytest.raises(RuntimeError, match="the code raises ValueError"):
        run(torch.full((5,), 50.0), torch.rand(5))


def test_ship_and_inspect_mention_inline_for_named_nodes_only(ship):
    shipment = ship(Net(), rand(2, 4))
    assert "named nodes (Spike)" in str(shipment) and "inline=True" in str(shipment)
    assert "inline=True" in "\n".join(describe_file(shipment.path))
    assert "inline" not in str(ship(torch.nn.Linear(4, 2), rand(2, 4))).replace(str(shipment.path), "")


def test_a_body_from_symbolic_is_inlined_too(ship):
    rounding = function(lambda ctx, x: torch.complex(x, x).real.round())
    rounding.symbolic = staticmethod(lambda g, x: g.op("Round", x))

    def model(x):
        return rounding.apply(x) * Spike.apply(x)

    path = ship(model, rand(3), inline=True).path
    assert not onnx.load(path).functions
    assert_like_eager(runner(path), model, rand(5, scale=4))


def test_the_command_takes_the_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inlined.py").write_text(
        "from support import Net, rand\n\ndef build():\n    return Net(), rand(2, 4)\n"
    )
    assert main(["ship", "inlined.py:build", "model.onnx", "--inline"]) == 0
    assert not onnx.load("model.onnx").functions


@pytest.mark.parametrize(("name", "inline", "message"), [("a.pt", True, "is for .onnx"), ("a.onnx", "no", "is a str")])
def test_wrong_uses_of_the_option(tmp_path, name, inline, message):
    with pytest.raises(gw.GradwrightError, match=message):
        gw.ship(Net(), rand(2, 4), tmp_path / name, inline=inline)


def test_a_square_weight_is_not_confused_with_its_transpose(in_openvino, tmp_path):
    model, x, cotangent = torch.nn.Linear(4, 4), rand(3, 4), torch.randn(3, 4)
    gw.ship(model, (x,), tmp_path / "model.onnx", vjp=True, inline=True)
    expected = [model(x).detach(), cotangent @ model.weight.detach()]
    torch.testing.assert_close(in_openvino(tmp_path / "model.onnx")(x, cotangent), expected)
