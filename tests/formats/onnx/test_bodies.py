"""What real Functions do inside, at sizes and values other than the example's."""

import math

import onnx
import pytest
import torch
from onnx_support import assert_like_eager, named_nodes, runner
from support import Spike, function, rand

import gradwright as gw


def masked(ctx, x, level):
    chosen = x > level
    picked = x[chosen]
    ctx.save_for_backward(chosen, picked)
    return picked.exp()


def unmasked(ctx, grad):
    chosen, picked = ctx.saved_tensors
    spread = grad.new_zeros(chosen.shape)
    spread[chosen] = grad * picked
    return spread, None


def scaled_by_item(ctx, x, power):
    ctx.scale = math.sqrt(x.abs().max().item() + power) / x.numel()
    return x * ctx.scale + torch.tensor([0.5]) * math.log(power)


def top_share(ctx, x, share):
    ctx.scale = share
    return x * (x >= x.flatten().kthvalue(1 + int(share * (x.numel() - 1))).values)


def by_float(ctx, x, slope):
    ctx.scale = slope
    if slope > 1:
        return torch.nn.functional.leaky_relu(x, slope)
    return torch.nn.functional.softplus(x, slope).clamp(max=slope * 3) + torch.arange(0, 1, slope).sum()


def iterated(ctx, x, tolerance):
    y = x.clone()
    while y.abs().max() > tolerance:
        y = y / 2 if y.sum() > 0 else y / torch.tensor(3.0)
    ctx.scale = y
    return y


def column_by_column(ctx, x, decay):
    y = torch.zeros_like(x)
    for t in range(1, x.size(1)):
        y[:, t] = y[:, t - 1] * decay + x[:, t]
    ctx.scale = y
    return y


def counted(ctx, x, level):
    ctx.scale = count = int((x > level).sum())
    return x + x.flatten()[:count].sum() + torch.ones(count).sum()


def narrowed(ctx, x, step):
    ctx.scale = step
    return ((x.half() / step).round() * step).to(x.dtype)


def rescaled(ctx, grad):
    return grad * ctx.scale, None


@pytest.mark.parametrize(
    "forward", [masked, scaled_by_item, top_share, by_float, iterated, column_by_column, counted, narrowed]
)
def test_forward_and_backward(ship, forward):
    apply = function(forward, unmasked if forward is masked else rescaled).apply

    def model(x):
        return apply(x, 0.3), apply(x.sin(), 1.5 if forward is by_float else 0.25)

    path = ship(model, rand(3, 4), vjp=True).path
    assert len(named_nodes(path)) == 2
    for x in (rand(5, 7, scale=3), rand(1, 2)):
        assert_like_eager(runner(path), model, x, vjp=True)


def test_a_function_that_asks_whether_its_inputs_are_one_tensor(ship):
    def forward(ctx, a, b):
        return a * 2 if a is b else a + b * 3

    apply = function(forward).apply

    def model(x):
        return apply(x, x), apply(x, x.sin())

    assert_like_eager(runner(ship(model, torch.randn(3)).path), model, torch.randn(5))


@pytest.mark.parametrize("limit", [math.inf, math.nan, 1e300, 1e-300])
def test_floats_that_do_not_fit_an_attribute(ship, limit):
    def forward(ctx, x, limit):
        return x * limit

    apply = function(forward).apply

    def model(x):
        return apply(x, limit)

    run = runner(ship(model, torch.randn(3).double()).path)
    assert_like_eager(run, model, torch.randn(5).double(), rtol=0, atol=0)


@gw.op
def overwrite(x, amount=0.1):
    x[0] += amount
    return x[1]


@gw.op
def passed_on(x):
    return x.contiguous()


@gw.op
def measured(x, size):
    return x.sum() / size, x.size(0) * 2


renamed = gw.op(name="Fire", domain="acme")(Spike.apply)


@pytest.mark.parametrize("vjp", [False, True])
def test_ops_that_overwrite_pass_on_measure_and_rename(ship, vjp):
    def model(x):
        y = x * 2
        row = overwrite(y)
        mean, count = measured(passed_on(y), x.size(1))
        return y * row, mean * count, renamed(x)

    path = ship(model, rand(3, 4), vjp=vjp).path
    onnx.checker.check_model(path, full_check=True)
    assert [node.op_type for node in named_nodes(path)] == ["overwrite", "passed_on", "measured", "Fire"]
    assert_like_eager(runner(path), model, rand(5, 2), vjp=vjp)
