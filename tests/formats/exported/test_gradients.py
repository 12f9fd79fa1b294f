"""The custom gradient inside a `.pt2`, in stock operators and in native ones."""

import pytest
import torch
from exported_support import assert_exports, assumptions, exported, is_native, reloaded
from support import Clip, Net, Spike, assert_equal, function, observe, rand

import gradwright as gw

INF, NAN = float("inf"), float("nan")


def saving(forward, backward):
    def run(ctx, x):
        y = forward(x)
        ctx.save_for_backward(x, y)
        return y

    return function(run, lambda ctx, grad: backward(grad, *ctx.saved_tensors))


def calling(fn):
    return lambda x: fn.apply(x * 1)


@pytest.mark.parametrize("act", [Spike, Clip])
def test_the_gradient_survives_saving_and_decomposing_at_any_batch_size(act):
    program = assert_exports(Net(act), (rand(1, 4),), (rand(7, 4),), (rand(0, 4),), (torch.randn(2, 4),))
    assert is_native(program) == (act is Clip)


def test_infinite_values_and_slopes_are_as_in_eager():
    root = saving(lambda x: x.abs().sqrt() * x.sign(), lambda grad, x, y: grad / y.abs() + grad)
    values = torch.tensor([0.0, -0.0, INF, -INF, NAN, 4.0], requires_grad=True)
    program = assert_exports(calling(root), (rand(5),), (values,), backend="portable")
    same = exported(calling(function(lambda ctx, x: x.clone())), rand(3))
    assert same(values).signbit().tolist()[:2] == [False, True]
    assert not is_native(program)


def test_a_gradient_that_is_none_stays_none_and_zeros_stay_zeros():
    fn = function(lambda ctx, a, b, c: a + b + c, lambda ctx, grad: (grad, None, torch.zeros_like(grad)))
    args = rand(3), rand(3), rand(3)
    exported(lambda a, b, c: fn.apply(a, b, c), *args)(*args).sum().backward()
    assert (args[0].grad.tolist(), args[1].grad, args[2].grad.tolist()) == ([1, 1, 1], None, [0, 0, 0])


def test_a_repeated_index_in_backward_keeps_the_last_value():
    def backward(ctx, grad):
        return torch.zeros_like(grad).scatter(0, ctx.index, grad), None

    def forward(ctx, x, index):
        ctx.index = index
        return x.clone()

    fn = function(forward, backward)
    assert_exports(lambda x, index: fn.apply(x, index), (rand(4), torch.tensor([1, 1, 0, 1])), backend="portable")


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_second_derivative_raises_at_order_one(decomposed):
    program, x = gw.export(calling(saving(torch.sin, lambda grad, x, y: grad * x * y)), rand(3)), rand(3)
    (grad,) = torch.autograd.grad(reloaded(program, decomposed)(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="_segment_reduce_backward"):
        torch.autograd.grad(grad.sum(), x)
    assert "second derivatives raise an error about _segment_reduce_backward" in assumptions(program)


@pytest.mark.parametrize("backend", ["portable", "native"])
def test_second_derivatives(backend):
    fn = saving(torch.sin, lambda grad, x, y: grad * x * y)
    assert_exports(lambda x: fn.apply(x * x), (rand(3),), (rand(5),), order=2, backend=backend)


def test_autocast_raises():
    loaded = exported(Net(), rand(2, 4))
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="autocast is off"):
        loaded(rand(2, 4))


class Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.mark_dirty(x.clamp_(min=0))
        count += 1
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 3, None


def test_a_native_function_overwrites_its_inputs():
    def model(x, count):
        hidden = x * 2
        Overwrite.apply(hidden[1:], count)
        return hidden

    assert is_native(assert_exports(model, (rand(4), torch.zeros(2)), (rand(6), torch.ones(3))))


class Halve(torch.autograd.Function):
    """Its loop, and the rows of its result, are beyond a shape function that runs the code."""

    @staticmethod
    def forward(ctx, x, rate):
        steps = 0
        while x.abs().max() > 1:
            x, steps = x * rate, steps + 1
        ctx.steps = steps
        return x.sum(1), x.new_full((x.size(1) + 1,), steps)

    @staticmethod
    def backward(ctx, grad, other):
        return (grad.clamp(-0.5, 0.5) * ctx.steps)[:, None].expand(-1, other.size(0) - 1), None


def test_a_native_function_keeps_its_loop_and_leaves_its_sizes_free():
    def model(x):
        return Halve.apply(x * 1, 1 / x.size(1))

    assert is_native(assert_exports(model, (rand(3, 4, scale=9),), (rand(5, 2, scale=900),)))


def test_a_native_result_of_another_shape_than_was_exported_raises():
    fn = function(lambda ctx, x: x[x > 0], lambda ctx, grad: grad.relu().sum().expand(3))
    with pytest.raises(RuntimeError, match=r"assuming that a result of Custom is float \[3\], and it is float \[2\]"):
        exported(calling(fn), torch.ones(3, requires_grad=True))(torch.tensor([1.0, -1.0, 1.0]))


def test_torch_compile_trains_a_loaded_program_with_native_operators():
    model, x = Net(Clip), rand(5, 4)
    loaded = torch.compile(exported(model, rand(3, 4)), backend="aot_eager", fullgraph=True)
    assert_equal(observe(loaded, (x,)), observe(model, (x,)))
