"""Sizes other than the example's give eager's result, or an error."""

import pytest
import torch
from exported_support import assert_exports, exported, reloaded
from support import Spike, assert_equal, function, observe, rand
from torch import nn

import gradwright as gw
from gradwright._ship.files import RECORDS
from gradwright._torch_private.tracing import _rules_out_one

A, B = "L['x'].size()[0]", "L['pair'][1].size()[2]"


def test_only_conditions_against_a_size_of_one_are_dropped():
    dropped = [f"{A} != 1", f"8*{A}*{B} != 8*{B}", f"{A} != {A}*{B}", f"((-1) + ({A} // 2)) != 1"]
    kept = [f"{A} != 3", f"{A} != {B}", f"{A} != 0", f"2*{A} != 6", f"{A} == 1", f"{A} != 1 or {B} == 4"]
    assert [text for text in dropped + kept if _rules_out_one(text)] == dropped


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@pytest.mark.parametrize(
    ("model", "other"),
    [
        (lambda x: torch.cross(x, x.sin()), (3, 3)),
        (lambda x: x * 2 if x.size(0) % 2 == 0 else x, (5, 3)),
        (lambda x: x * 2 if x.size(0) > x.size(1) else x, (2, 3)),
        (lambda x: x * 2 if x.size(0) >= 2 else x, (1, 3)),
    ],
)
def test_a_condition_on_sizes_is_still_checked_after_loading_and_decomposing(model, other):
    program = gw.export(model, rand(4, 3))
    with pytest.raises(AssertionError, match="Guard failed"):
        reloaded(program)(rand(*other))
    with pytest.raises(RuntimeError, match="the sizes meet the conditions"):
        reloaded(program, decomposed=True)(rand(*other))


@pytest.mark.parametrize("vjp", [False, True])
def test_a_write_through_a_reshape_raises_where_eager_would_write_to_a_copy(vjp):
    def forward(ctx, x):
        out = x.clone()
        out.flatten()[:2] = 0
        return out

    fn = function(forward)
    loaded, more = exported(lambda x: fn.apply(x), rand(3, 4), vjp=vjp), [torch.ones(3, 4)] * vjp
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        loaded(rand(4, 3).t(), *more)


def test_a_size_of_one_is_ruled_out_where_eager_takes_another_way():
    def model(x):
        y = x * 2
        y[:, 1:].contiguous().zero_()
        return Spike.apply(y) + y

    program = assert_exports(model, (rand(3, 4),), (rand(2, 5),))
    with pytest.raises(AssertionError, match="Guard failed"):
        reloaded(program)(rand(1, 4))


class Pairs(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick, self.first, self.second = pick, nn.Linear(1, 4), nn.Linear(4, 1)

    def forward(self, positions):
        energy = self.second(self.first(self.pick(positions)[:, None]).tanh()).sum()
        return torch.autograd.grad(energy, positions, create_graph=True)[0]


def each_pair(positions):
    first, second = torch.triu_indices(positions.size(0), positions.size(0), 1)
    return (positions[first] - positions[second]).square().sum(-1)


def within_cutoff(positions):
    distances = (positions[:, None] - positions).square().sum(-1)
    return distances[distances < 4]


@pytest.mark.parametrize("pick", [each_pair, within_cutoff])
def test_forces_from_a_list_of_pairs(pick):
    model, positions = Pairs(pick), rand(9, 3)
    assert_equal(observe(exported(model, rand(4, 3)), (positions,)), observe(model, (positions,)), atol=1e-4, rtol=1e-4)


def test_distances_on_both_sides_of_the_change_of_algorithm():
    codes = torch.randn(8, 4)
    assert_exports(
        lambda x: Spike.apply(x) * torch.cdist(x, codes).argmin(1, keepdim=True), (rand(3, 4),), (rand(40, 4),)
    )


def test_a_backward_that_calls_the_gradients_of_a_convolution():
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return nn.functional.conv2d(x, weight.sign(), stride=2)

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return nn.grad.conv2d_input(x.shape, weight, grad, 2), nn.grad.conv2d_weight(x, weight.shape, grad, 2)

    fn = function(forward, backward)
    example, other = (rand(2, 3, 7, 7), rand(4, 3, 3, 3)), (rand(5, 3, 10, 9), rand(4, 3, 3, 3))
    assert_exports(lambda x, weight: fn.apply(x, weight), example, other, backend="portable")


def test_a_branch_that_writes_under_a_mask():
    def model(x):
        out, chosen = torch.zeros_like(x), x[:, 0] > 1
        if chosen.any():
            out[chosen] = Spike.apply(x[chosen]) * 2
        return out + x

    assert_exports(model, (rand(3, 4, scale=9),), (rand(6, 2, scale=9),), (rand(5, 2, scale=0.01),))


def test_a_trial_that_rounding_decides_is_left_out(monkeypatch):
    """Here the file computes with another rounding, which only the large values make visible."""

    def model(x):
        return (Spike.apply(x) + x**4).sin()

    from gradwright._formats.exported.replay import rewrites

    monkeypatch.setitem(rewrites._REWRITES, torch.ops.aten.pow.Tensor_Scalar, lambda x, _: x * x * x * x)
    matched = RECORDS[gw.export(model, torch.rand(64) + 0.5)]["verified"]["matched"]
    assert "the example" in matched and "values 16 times as large" not in matched
