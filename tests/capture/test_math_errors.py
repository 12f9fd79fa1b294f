"""Where Python's `math` raises, generated code doesn't carry on with a NaN or an inf."""

import math

import numpy as np
import pytest
import torch
from support import ENGINES, assert_matches, function, rand, recorded

import gradwright as gw

CASES = [
    (lambda ctx, x, k: x * math.sqrt(k), -1.0, math.inf),
    (lambda ctx, x, k: x * math.log(k), 0.0, math.nan),
    (lambda ctx, x, k: x / math.exp(k), 1000.0, -math.inf),
    (lambda ctx, x, k: x * math.pow(k, 0.5), -2.0, 0.0),
    (lambda ctx, x, k: x * math.sin(k), math.inf, math.nan),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("forward", "raises", "odd"), CASES)
def test_it_raises_exactly_where_python_does(engine, forward, raises, odd):
    scale = function(forward, lambda ctx, grad: (grad, None))
    apply = recorded(scale, engine, rand(3), 2.0)
    assert_matches(apply, scale.apply, rand(3), odd)
    with pytest.raises((ValueError, OverflowError)):
        scale.apply(rand(3), raises)
    with pytest.raises((ValueError, OverflowError, RuntimeError, torch.jit.Error), match=r"undefined|math"):
        apply(rand(3), raises)


class Handled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, k):
        ctx.k = k
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        try:
            scale = 1 / math.exp(ctx.k)
        except OverflowError:
            scale = 3.0
        return grad * scale, None


def test_a_function_that_handles_an_error_runs_as_it_is():
    op, x = gw.compile(Handled), rand(2)
    with pytest.warns(UserWarning, match="inside `try`"):
        op(x, 2.0)
    op(x, 1000.0).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_array_that_changes_before_backward_is_noticed():
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    op, gain = gw.compile(function(forward, lambda ctx, grad: (grad * float(ctx.gain[0]), None))), np.ones(1)
    y = op(rand(2), gain)
    gain += 2
    with pytest.raises(gw.Unsupported, match="was changed"):
        y.sum().backward()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_nan_argument_is_recognised(engine):
    scale = function(lambda ctx, x, k: x * (2.0 if math.isnan(k) else 3.0), lambda ctx, grad: (grad, None))
    assert recorded(scale, engine, rand(1), 1.0)(torch.ones(1), math.nan).item() == 2


def test_a_forward_that_handles_an_error_is_compiled_and_hands_over():
    def forward(ctx, x, k):
        try:
            return x * math.log(k)
        except ValueError:
            return x * 5

    op = gw.compile(function(forward, lambda ctx, grad: (grad, None)))
    assert (op(torch.ones(1), 1.0).item(), op.backend) == (0, "native")
    assert (op(torch.ones(1), 0.0).item(), op.backend) == (5, "eager")
