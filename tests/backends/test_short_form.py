"""A portable Function whose backward only scales, masks and sums needs no autograd engine in its forward."""

import math

import pytest
import torch
from fusing import assert_same, from_text
from support import Net, assert_matches, capture, rand, recorded

import gradwright as gw
from gradwright._ir.passes.linear_graph import linear_graph

SAVES = "ctx.save_for_backward(x, step)\nreturn (x / step).round()"
SIMPLE = [
    "return grad, None",
    "return grad * 1, None",
    "return -(0.3 * grad) * x / step, None",
    "return torch.where(x != 0, grad / x, torch.zeros_like(grad)), None",
    "return torch.where(x > 0, 0, grad) / x, None",
    "grad = grad.clone()\ngrad[x > 1] = 0\nearly = grad * 2\ngrad *= x\nreturn early, grad.sum(0)",
    "return grad.masked_fill(x < 0, 0), (grad * x).sum(-2) / x.numel()",
    "return grad * x, grad * 2",
    "weighted = grad * step\nreturn weighted - x * (weighted * x).mean(-1, keepdim=True), (grad + grad).mean(0)",
    "total = grad.sum() * x\ntotal -= grad\nreturn total, grad.mean() * step",
]
OTHERS = [
    "return grad.flip(0), None",
    "return grad.add(grad * x, alpha=2), None",
]


def quantiser(backward):
    return from_text("x, step", SAVES, f"x, step = ctx.saved_tensors\n{backward}")


def runs_the_engine(apply, *args):
    with torch.profiler.profile(acc_events=True) as profile:
        apply(*args)
    return any("autograd::engine" in event.name for event in profile.events())


def awkward(*shape):
    special = torch.tensor([0.0, 2.0, -1.0, math.inf, math.nan, 0.7])
    return special[torch.randint(len(special), shape)].requires_grad_()


@pytest.mark.parametrize("backward", SIMPLE + OTHERS)
def test_gradients_are_eagers(backward):
    fn = quantiser(backward)
    apply = recorded(fn, "portable", rand(3, 4), rand(4))
    assert runs_the_engine(apply, rand(5, 6), rand(6)) == (backward in OTHERS)
    for x, step in [
        (awkward(9, 6), rand(6)),
        (rand(6, 5).T, rand(6)),
        (rand(5, 6).detach(), rand(6)),
        (rand(5, 6), rand(6).detach()),
        (rand(0, 6), rand(6)),
        (rand(5, 6), rand(6, dtype=torch.float64)),
        (rand(5, 6), rand(1)),
    ]:
        assert_same(apply, fn.apply, x, step)


@pytest.mark.parametrize("backward", SIMPLE[:8])
def test_an_infinite_gradient_is_masked_as_in_eager(backward):
    fn, args, seed = quantiser(backward), (awkward(30, 4), rand(4)), awkward(30, 4).detach()
    grads = [
        torch.autograd.grad(f(*args), args, seed, allow_unused=True)
        for f in (recorded(fn, "portable", *args), fn.apply)
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


def test_a_factor_that_backward_overwrites_has_no_short_form():
    fn = quantiser("factor = x * 2\nscaled = grad * factor\nfactor.add_(1)\nreturn scaled * factor, None")
    assert linear_graph(capture(fn, rand(3, 4), rand(4)).programs[0]) is None


def test_a_factor_that_is_overwritten_later_keeps_its_value():
    x, step = rand(3, 4), torch.ones(4)
    h = x.clone()
    y = recorded(quantiser("return grad * x, None"), "portable", x, step)(h, step)
    h.data.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x)


def test_the_output_can_be_overwritten_without_touching_the_input():
    for backward in SIMPLE[:3]:
        fn = quantiser(backward)
        apply = recorded(fn, "portable", rand(3, 4), rand(4))
        assert_matches(lambda *a, f=apply: f(*a).mul_(2), lambda *a, f=fn: f.apply(*a).mul_(2), rand(5, 4), rand(4))


def test_it_survives_freezing():
    model = Net().eval()
    frozen, x = torch.jit.freeze(gw.script(model, rand(2, 4), backend="portable")), rand(7, 4)
    assert_matches(lambda x: frozen(x), lambda x: model(x), x)
