"""What both back ends owe to autograd."""

import math

import pytest
import torch
from support import Clip, Spike, assert_matches, function, rand, recorded
from torch.autograd.function import once_differentiable

both = pytest.mark.parametrize("engine", ["portable", "native"])


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.log1p(x.exp())
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + y)


class Two(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2, x * 3, x.argmax(), None

    @staticmethod
    def backward(ctx, first, second, _index, _none):
        return first * 5 + second / ctx.saved_tensors[0]


@both
def test_none_stays_none_and_zeros_stay_zeros(engine):
    def forward(ctx, a, b, c):
        ctx.save_for_backward(b)
        return a * b * c

    fn = function(forward, lambda ctx, grad: (grad * ctx.saved_tensors[0], None, torch.zeros_like(grad)))
    args = rand(3), rand(3), rand(3)
    grads = torch.autograd.grad(recorded(fn, engine, *args)(*args).sum(), args, allow_unused=True)
    assert torch.equal(grads[0], args[1]) and grads[1] is None and torch.equal(grads[2], torch.zeros(3))


@both
def test_an_unused_output_gets_zeros(engine):
    apply = recorded(Two, engine, rand(3))
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    assert_matches(lambda x: apply(x)[0], lambda x: Two.apply(x)[0], x)
    assert [getattr(output, "requires_grad", None) for output in apply(x)] == [True, True, False, None]


@both
def test_a_gradient_is_summed_and_cast_to_its_input(engine):
    fn = function(lambda ctx, a, b: a + b, lambda ctx, grad: (grad * 2, grad * 3))
    apply = recorded(fn, engine, rand(2, 3), rand(2, 3))
    assert_matches(apply, fn.apply, rand(4, 3, dtype=torch.float64), rand(3))


@both
def test_infinities_and_nan_are_where_eager_has_them(engine):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.log()

    fn = function(forward, lambda ctx, grad: torch.where(ctx.saved_tensors[0] != 0, grad / ctx.saved_tensors[0], 0))
    x = torch.tensor([0.0, -1.0, math.inf, math.nan, 2.0], requires_grad=True)
    assert_matches(recorded(fn, engine, rand(3)), fn.apply, x)


@both
def test_without_gradients(engine):
    apply, x = recorded(Spike, engine, rand(3)), rand(4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = apply(x)
        assert torch.equal(y, Spike.apply(x)) and not y.requires_grad


@both
def test_the_layout_of_the_output_is_eagers(engine):
    x = rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert recorded(Spike, engine, rand(1, 2, 3, 4))(x).stride() == Spike.apply(x).stride()


@both
def test_second_derivatives(engine):
    apply = recorded(Softplus, engine, rand(3), order=2)
    assert_matches(apply, Softplus.apply, rand(2, 5, dtype=torch.float64), order=2)
    assert_matches(lambda x: apply(x * x) ** 2, lambda x: Softplus.apply(x * x) ** 2, rand(4), order=2)


def test_native_third_derivatives():
    assert_matches(recorded(Softplus, "native", rand(3)), Softplus.apply, rand(5, dtype=torch.float64), order=3)


@both
def test_once_differentiable_raises(engine):
    fn = function(Softplus.forward, once_differentiable(Softplus.backward))
    x = rand(3)
    (grad,) = torch.autograd.grad((recorded(fn, engine, x)(x) ** 2).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"once_differentiable|not implemented"):
        grad.sum().backward()


@both
def test_a_function_in_backward_raises_rather_than_lose_its_derivative(engine):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    fn, x = function(forward, lambda ctx, grad: grad * Clip.apply(ctx.saved_tensors[0])), rand(3)
    apply = recorded(fn, engine, x)
    assert_matches(apply, fn.apply, x)
    (grad,) = torch.autograd.grad(apply(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivative|not implemented"):
        torch.autograd.grad(grad.sum(), x)


@both
def test_amp_decorators(engine):
    forward = torch.amp.custom_fwd(Softplus.forward, device_type="cpu")
    fn = function(forward, torch.amp.custom_bwd(Softplus.backward, device_type="cpu"))
    assert_matches(recorded(fn, engine, rand(3)), fn.apply, rand(4))


def test_random_numbers_are_eagers():
    def forward(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x + ctx.noise

    fn = function(forward, lambda ctx, grad: grad * ctx.noise * torch.randn_like(grad))
    assert_matches(recorded(fn, "native", rand(3)), fn.apply, rand(4, 2))
