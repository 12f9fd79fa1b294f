"""`gw.check` as a call: what it takes, what it leaves alone, and what it returns."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Clip, Spike, function, rand

import gradwright as gw


class Square(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("given", [Square, Square.apply, gw.compile(Square), gw.compile(Square).apply])
def test_ways_to_name_the_function(given):
    assert str(gw.check(given, rand(3))).endswith(
        "Square: no problems found (gradient for x right to 1e-4 on float64 inputs)"
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3.0, rand(2)), {}, "takes a Function or a model"),
        ((Square, rand(2)), {"surrogate": ("y",)}, "names y, which no forward takes"),
        ((Square, rand(2)), {"surrogate": 1}, "`surrogate` is 1"),
        ((Square, rand(2)), {"ignore": ("GW999",)}, "no code GW999"),
        ((torch.nn.Linear(3, 1), rand(2)), {}, "Linear fails on the example"),
        ((torch.nn.LazyLinear(3), rand(2)), {}, "lazy module"),
        ((torch.nn.ReLU, rand(2)), {}, "the class ReLU"),
        ((Square, {"x": rand(2)}), {}, "`args` is a dict"),
        ((Square, (torch.arange(3),)), {}, "no argument can have a gradient"),
        ((Square, torch.ones(2, device="meta")), {}, "meta"),
        ((Square, rand(2)), {"order": 0}, "`order` is 0"),
    ],
)
def test_wrong_usage(arguments, options, message):
    with pytest.raises(gw.GradwrightError, match=message):
        gw.check(*arguments, **options)


def test_nothing_to_compare_does_not_pass():
    assert not gw.check(function(lambda ctx, x: x[:0], lambda ctx, grad: None), rand(3)).ok
    assert not gw.check(Square, torch.eye(2).to_sparse()).ok


def test_without_requires_grad_the_gradients_that_backward_gives_are_checked():
    def forward(ctx, x, gain):
        ctx.save_for_backward(gain)
        return x * gain

    fn = function(forward, lambda ctx, g: (g * ctx.saved_tensors[0], None))
    assert "gradient for x right" in str(gw.check(fn, (torch.randn(3), torch.randn(3))))
    assert not gw.check(fn, (rand(3), rand(3))).ok


class Meddles(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x, buffer, layer, log, generator):
        Meddles.calls += 1
        log["seen"].append(random.random() + np.random.rand())
        buffer.add_(1)
        layer.bias.data.add_(1)
        ctx.gain = 2 + float(torch.rand((), generator=generator) + torch.rand(())) + layer.bias[0].item()
        ctx.mark_dirty(x.mul_(ctx.gain))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.gain, None, None, None, None


def test_everything_is_left_as_found():
    x, buffer, layer, log, generator = rand(3), torch.zeros(2), torch.nn.Linear(2, 2), {"seen": []}, torch.Generator()
    x.grad = torch.ones(3)

    def state():
        tensors = (x, x.grad, buffer, layer.bias, torch.get_rng_state(), generator.get_state())
        numbers = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return [(t.tolist(), t._version, t.dtype) for t in tensors], numbers, repr(log), dict(vars(Meddles))

    before = state()
    report = gw.check(Meddles, (x, buffer, layer, log, generator))
    report.to_html()
    assert state() == before and torch.get_default_dtype() is torch.float32
    assert report.ok, report


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    wrong = function(lambda ctx, x: x @ (2 * torch.eye(3).to(x)), lambda ctx, g: 2.002 * g)
    with mode():
        assert gw.check(Square, torch.randn(3)).ok
        assert "1.001 times" in gw.check(wrong, torch.randn(2, 3)).findings[0].message


def test_raise_if_failed():
    gw.check(Spike, rand(9)).raise_if_failed()
    with pytest.raises(gw.GradwrightError, match=r"(?s)error\[GW216\].*has the wrong sign.*help: Negate it"):
        gw.check(function(lambda ctx, x: -x), rand(3)).raise_if_failed()


def works(report):
    report.compatibility()
    return {row["feature"]: row["works"] for row in json.loads(report.to_json())["compatibility"]}


def test_where_it_works_is_computed_when_asked_for():
    report = gw.check(Square, rand(3))
    assert "Where it works" not in str(report)
    assert [feature for feature, answer in works(report).items() if answer != "yes"] == ["forward mode"]
    assert report.ok and "Write a static jvp" in str(report) and len(report.compatibility()) == 8


def test_where_it_does_not_work():
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w if x.sum().item() else x

    fn = function(forward, lambda ctx, g: (g @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ g))
    table = works(gw.check(fn, (rand(2, 2), rand(2, 2))))
    assert table["double backward"] == "yes"
    assert {table[feature] for feature in ("torch.func.grad", "autocast", "torch.compile")} == {"no"}
    table = works(gw.check(Clip, rand(9)))
    assert (table["portable back end"], table["native back end"]) == ("no", "yes")


def test_an_elementwise_function_is_plotted():
    (plot,) = gw.check(Spike, torch.linspace(-2, 2, 12).view(3, 4))._plots()
    forward, slope, backward = plot.curves
    assert list(forward.y) == [float(x > 0) for x in forward.x]
    assert {y for y in slope.y if not math.isnan(y)} == {0}
    assert backward.y == pytest.approx([max(1 - abs(x), 0) for x in backward.x])
    assert gw.check(function(lambda ctx, x: x.flip(0), lambda ctx, g: g.flip(0)), rand(9))._plots() == []


def test_the_json_keeps_its_format():
    def shape(value):
        if isinstance(value, dict):
            return {key: shape(item) for key, item in value.items()}
        return [shape(item) for item in value[:1]] if isinstance(value, list) else type(value)

    sample = json.loads((Path(__file__).parent / "samples" / "report-1.json").read_text())
    report = gw.check(Spike, rand(9))
    report.compatibility()
    assert sample["format"] == 1 and shape(json.loads(report.to_json())) == shape(sample)
