"""Branches, loops and Python numbers in an exported graph."""

import math

import pytest
import torch
from exported_support import assert_exports, assumptions, exported, is_native
from support import Spike, function, line_of, rand

import gradwright as gw


def forward_of(compute):
    fn = function(lambda ctx, x: compute(x), lambda ctx, grad: grad * 2)
    return lambda x: fn.apply(x)


def iterating(x):
    root = torch.ones_like(x)
    while (root * root - x.abs() - 1).abs().max() > 1e-3 * (1 + x.abs().max()):
        root = (root + (x.abs() + 1) / root) / 2
    return root


def row_by_row(x):
    out, total = torch.zeros_like(x), 0.0
    for row in range(x.size(0)):
        if x[row].sum() > 0:
            out[row] = x[row - 1] + total
        total += row / 2
    return out


def branching(x):
    if x.max() > 10:
        x = x.gather(0, x.argsort(0))
    return x + 1


def arithmetic(x):
    peak = x.abs().max().item()
    scale = math.exp(-peak / 50) / math.sqrt(x.numel()) + abs(x.size(0) - 4) + int(peak) % 3
    y = (x * scale).clamp(min=-peak / 2) + torch.full_like(x, min(peak, 2.0))
    return torch.where(y > scale, y, peak) ** 2


@pytest.mark.parametrize("compute", [iterating, row_by_row, branching, arithmetic])
def test_a_portable_forward_keeps_its_control_flow(compute):
    assert_exports(forward_of(compute), (rand(3, 4),), (rand(6, 2, scale=30),), (rand(1, 1),), backend="portable")


def test_a_gradient_through_a_branch_is_that_of_the_side_taken():
    def model(x):
        y = Spike.apply(x) + x
        if x.min() > 0:
            y[0] = 0.5
            y = (y * x).log()
        return y

    positive = (torch.rand(5) + 0.1).requires_grad_()
    assert_exports(model, (torch.tensor([1.0, -1.0, 0.0], requires_grad=True),), (positive,))


def test_an_error_of_the_side_taken_is_raised():
    def model(x):
        if x.sum() > 0:
            if x.max() > 100:
                raise ValueError("too large")
            x = x * 2
        return Spike.apply(x)

    loaded = exported(model, torch.ones(3))
    assert loaded(torch.tensor([500.0, -900.0])).tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="raises ValueError"):
        loaded(torch.tensor([500.0, 1.0]))


def over_time(x):
    state, spikes = torch.zeros_like(x[0]), []
    for frame in x:
        state = state * 0.9 + frame
        spikes.append(Spike.apply(state))
    return torch.stack(spikes)


def test_a_loop_that_carries_a_gradient_is_unrolled_and_guarded():
    program = assert_exports(over_time, (rand(3, 4),), (rand(3, 7),))
    assert "this loop runs 3 times;" in assumptions(program)
    for steps in (1, 2, 4):
        with pytest.raises(AssertionError, match=r"Guard failed: x.size\(\)\[0\]"):
            program.module()(rand(steps, 4))


@pytest.mark.parametrize(
    "model",
    [lambda x: x * 2 if x.size(0) == 1 else x * 3, lambda x: x.squeeze() * x.squeeze().dim(), lambda x: x / len(x[:2])],
)
def test_a_size_of_one_is_right_or_raises(model):
    loaded, x = exported(model, rand(3, 4)), rand(1, 4)
    try:
        result = loaded(x)
    except (AssertionError, RuntimeError) as error:
        assert "Guard failed" in str(error) or "assuming that" in str(error)
    else:
        torch.testing.assert_close(result, model(x))


def test_another_rank_or_dtype_raises():
    loaded = exported(lambda x: Spike.apply(x) * x.dim(), rand(3, 4))
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        loaded(rand(3, 4, dtype=torch.float64))
    with pytest.raises(RuntimeError, match=r"input.dim\(\) = 3"):
        loaded(rand(3, 4, 2))


def test_a_loop_on_values_that_carries_a_gradient():
    def shrink(x):
        while x.abs().max() > 1:
            x = x / 2
        return x

    with pytest.raises(gw.Unsupported, match="depends on the values") as caught:
        gw.export(shrink, rand(3, scale=9), backend="portable")
    assert line_of(caught.value.findings[0]).startswith("while x.abs()")
    assert is_native(assert_exports(shrink, (rand(3, scale=9),), (rand(5, scale=90),), (rand(2, scale=0.01),)))

    def forward(ctx, x):
        ctx.peak = x.abs().max()
        return x.clone()

    def backward(ctx, grad):
        peak = ctx.peak
        while peak > 1:
            peak, grad = peak / 2, grad / 2
        return grad

    fn = function(forward, backward)
    assert is_native(assert_exports(lambda x: fn.apply(x), (rand(3, scale=9),), (rand(4, scale=900),)))
