import math

import pytest
import torch
from support import Spike, assert_matches, capture, function, line_of, rand, recorded

import gradwright as gw
from gradwright._backends.choice import lower


def saves(ctx, x):
    ctx.save_for_backward(x)
    return x * 2


def masked(ctx, grad):
    grad = grad.clone()
    grad[ctx.saved_tensors[0] > 0] = 0
    return grad


def accumulated(ctx, grad):
    total = torch.zeros_like(grad)
    for t in range(grad.size(0)):
        total[t:] += grad[t] * ctx.saved_tensors[0][t]
    return total


def through_detach(ctx, grad):
    with torch.no_grad():
        return grad.detach() * 3


def projected(ctx, grad):
    (x,) = ctx.saved_tensors
    return grad - x * (grad * x).sum(-1, keepdim=True) + (x @ x.T @ grad) / 2


@pytest.mark.parametrize("backward", [masked, accumulated, through_detach, projected])
def test_linear_backward(backward):
    fn = function(saves, backward)
    assert_matches(recorded(fn, "portable", rand(3, 4)), fn.apply, rand(5, 2))


def clipped_far_away(ctx, grad):
    return grad.clamp(-1e6, 1e6)


def offset(ctx, grad):
    return grad + 1e-9 * ctx.saved_tensors[0]


def squared(ctx, grad):
    return grad * grad


def ignored(ctx, grad):
    return ctx.saved_tensors[0] * 2


def branches_on_it(ctx, grad):
    return grad / 2 if grad.norm() > 1e6 else grad


def filled(ctx, grad):
    grad = grad.clone()
    grad[ctx.saved_tensors[0] > 100] = 1
    return grad


def filled_through_a_view(ctx, grad):
    out = torch.ones_like(grad)
    out[0].copy_(grad[0])
    return out


def through_integers(ctx, grad):
    return grad.long().float()


def overwrites_it(ctx, grad):
    return grad.mul_(2)


@pytest.mark.parametrize(
    "backward",
    [
        clipped_far_away,
        offset,
        squared,
        ignored,
        branches_on_it,
        filled,
        filled_through_a_view,
        through_integers,
        overwrites_it,
    ],
)
def test_what_stock_operators_cannot_carry_goes_native(backward):
    fn = function(saves, backward)
    programs = capture(fn, rand(3, 4)).programs
    with pytest.raises(gw.Unsupported, match="GW106"):
        lower(programs, "portable", 1)
    assert lower(programs, "auto", 1).backend == "native"
    assert_matches(recorded(fn, "native", rand(3, 4)), fn.apply, rand(5, 2, scale=1000))


def test_the_refusal_names_the_nonlinear_line():
    with pytest.raises(gw.Unsupported) as refusal:
        lower(capture(function(saves, squared), rand(3)).programs, "portable", 1)
    assert line_of(refusal.value.findings[0]) == "return grad * grad"


def test_a_second_derivative_above_the_order_raises():
    x = rand(3)
    (grad,) = torch.autograd.grad(recorded(Spike, "portable", x)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.autograd.grad(grad.sum(), x)


def test_a_backward_that_reads_no_input_is_exact_at_any_order():
    fn = function(lambda ctx, x: x.round(), lambda ctx, grad: grad * 0.5)
    apply = recorded(fn, "portable", rand(3))
    assert_matches(lambda x: apply(x.sin()) ** 3, lambda x: fn.apply(x.sin()) ** 3, rand(5, scale=3), order=3)


def test_an_infinite_second_derivative_spoils_no_first():
    fn = function(saves, lambda ctx, grad: grad * ctx.saved_tensors[0].sqrt())
    x = torch.tensor([0.0, 4.0, math.inf], requires_grad=True)
    assert_matches(recorded(fn, "portable", torch.rand(3, requires_grad=True), order=2), fn.apply, x)


def test_a_second_order_that_is_not_elementwise_goes_native():
    assert lower(capture(function(saves, projected), rand(3, 4)).programs, "auto", 2).backend == "native"


def test_overwriting_a_saved_input_cannot_change_the_gradient():
    fn = function(saves, lambda ctx, grad: grad * ctx.saved_tensors[0])
    x = rand(3)
    h = x.clone()
    y = recorded(fn, "portable", x)(h)
    h.data.zero_()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x)


def test_a_guarded_division_stays_finite_after_optimisation():
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return torch.where(x != 0, grad * 3 / x, torch.zeros_like(x)) * 2 * 3 * 4

    fn = function(saves, backward)
    assert_matches(recorded(fn, "portable", rand(3)), fn.apply, torch.tensor([0.0, 2.0], requires_grad=True))


def scattered(ctx, grad):
    return torch.zeros_like(grad).scatter_(0, ctx.saved_tensors[0].long(), grad)


def put(ctx, grad):
    out = grad * 2
    out[ctx.saved_tensors[0].long()] = grad
    return out


@pytest.mark.parametrize("backward", [scattered, put])
def test_a_repeated_index_overwrites(backward):
    fn = function(saves, backward)
    apply = recorded(fn, "portable", torch.tensor([0.0, 1.0], requires_grad=True))
    assert_matches(apply, fn.apply, torch.tensor([2.0, 0.0, 2.0, 2.0], requires_grad=True))


def test_backward_may_view_its_gradient_or_make_it_contiguous():
    def backward(ctx, grad):
        flat = grad.view(-1) if grad.is_contiguous() else grad.contiguous().view(-1)
        return flat.view(grad.shape) * 2

    fn = function(saves, backward)
    assert_matches(recorded(fn, "portable", rand(3, 4)), fn.apply, rand(4, 3).T)
