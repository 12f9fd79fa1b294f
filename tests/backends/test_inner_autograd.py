"""A backward that calls `torch.autograd.grad`."""

import pytest
import torch
from support import Spike, assert_matches, function, line_of, rand, recorded

import gradwright as gw


def fire(ctx, x, gain):
    ctx.save_for_backward(x, gain, output := (x > 0).to(x.dtype) * gain)
    return output


def surrogate(ctx, grad):
    x, gain = (t.detach().requires_grad_() for t in ctx.saved_tensors[:2])
    with torch.enable_grad():
        soft = torch.sigmoid(x.contiguous() * 4) * gain
    return torch.autograd.grad(soft, (x, gain), grad)


def differentiable(ctx, grad):
    x, gain, _ = ctx.saved_tensors
    with torch.enable_grad():
        return torch.autograd.grad((x.tanh() * gain * grad).sum(), [x, gain], create_graph=True)


def with_parts_held_still(ctx, grad):
    x = ctx.saved_tensors[0].detach()
    x.requires_grad = True
    before = x.cos()
    with torch.enable_grad():
        y = x.sin() * before
        with torch.no_grad():
            scale = x.exp()
        y = y * scale if grad.sum() > 0 else y + x * scale
        y[y > 1] = 0
    return torch.autograd.grad(y, x, grad)[0], None


def implicit(ctx, grad):
    _, gain, output = ctx.saved_tensors
    z = output.detach().requires_grad_()
    with torch.enable_grad():
        step = (z * 0.3).sin()
    total, change = grad, grad
    while change.abs().max() > 1e-3:
        (change,) = torch.autograd.grad(step, z, change, retain_graph=True)
        total = total + change
    return total * gain, None


def by_vjp(ctx, grad):
    return torch.autograd.functional.vjp(lambda x, gain: x.erf() * gain, ctx.saved_tensors[:2], grad)[1]


@pytest.mark.parametrize("engine", ["interpreter", "native"])
@pytest.mark.parametrize("backward", [surrogate, differentiable, with_parts_held_still, implicit, by_vjp])
def test_it_matches_eager_beyond_the_example(backward, engine):
    fn = function(fire, backward)
    apply = recorded(fn, engine, rand(3), rand(3))
    for shape, dtype in (((3,), torch.float32), ((4, 5), torch.float64), ((40,), torch.float32)):
        assert_matches(apply, fn.apply, rand(*shape, dtype=dtype), rand(shape[-1], dtype=dtype))
    if backward is not by_vjp:
        assert_matches(apply, fn.apply, rand(6), rand(6), order=2)


def test_it_is_compiled_and_shipped_as_a_native_operator(tmp_path):
    fn = function(fire, torch.autograd.function.once_differentiable(surrogate))
    op = gw.compile(fn)
    assert_matches(op, fn.apply, rand(3), rand(3))
    shipment = gw.ship(lambda x, gain: fn.apply(x, gain), (rand(3), rand(3)), tmp_path / "model.pt")
    assert (op.backend, shipment.functions[0].backend) == ("native", "native")
    assert_matches(gw.load(tmp_path / "model.pt"), fn.apply, rand(2, 4), rand(4))
    with pytest.raises(gw.Unsupported, match="backward uses autograd"):
        gw.compile(fn, backend="portable")(rand(3), rand(3))


def accumulates(ctx, grad):
    x = ctx.saved_tensors[0].detach().requires_grad_()
    with torch.enable_grad():
        x.sin().backward(grad)  # here
    return x.grad, None


def through_a_function(ctx, grad):
    x = ctx.saved_tensors[0].detach().requires_grad_()
    with torch.enable_grad():
        y = x + Spike.apply(x * 0.01 + 5)  # here
    return torch.autograd.grad(y, x, grad)[0], None


@pytest.mark.parametrize("backward", [accumulates, through_a_function])
def test_what_is_still_refused(backward):
    with pytest.raises(gw.Unsupported) as refusal:
        gw.compile(function(fire, backward), backend="native")(rand(3), rand(3))
    assert line_of(refusal.value.findings[0]).endswith("# here")


def test_a_backward_that_comes_back_to_itself_raises():
    def backward(ctx, grad):
        x, _, output = ctx.saved_tensors
        with torch.enable_grad():
            y = x * (output if grad.sum() > 100 else x)
        return torch.autograd.grad(y, x, grad)[0], None

    x = rand(3)
    output = gw.compile(function(fire, backward), backend="native")(x, rand(3))
    with pytest.raises(RuntimeError, match="through its own output"):
        (output * 1000).sum().backward()
