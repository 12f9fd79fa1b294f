"""What a user does with autograd gives eager's result in a converted model, or raises. Never another number."""

import copy
import io

import pytest
import torch
from support import Spike, assert_equal, function, rand, run_python
from torch.autograd import forward_ad

import gradwright as gw

each_format = pytest.mark.parametrize("suffix", [".pt", ".pt2"])


def converted(model, inputs, suffix, **options):
    """As stock PyTorch loads it, with weights of its own."""
    model, buffer = copy.deepcopy(model), io.BytesIO()
    if suffix == ".pt":
        torch.jit.save(gw.script(model, inputs, **options), buffer)
        return torch.jit.load(io.BytesIO(buffer.getvalue()))
    torch.export.save(gw.export(model, inputs, **options), buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue())).module()


def saving_both(ctx, x, w):
    ctx.save_for_backward(x, w)
    return x * w


def keeping_both(ctx, x, w):
    ctx.x, ctx.w = x, w
    return x * w


Mul = function(saving_both, lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]))
OnlyFirst = function(saving_both, lambda ctx, grad: (grad * ctx.saved_tensors[1], None))
KeptFirst = function(keeping_both, lambda ctx, grad: (grad * ctx.w, None))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@each_format
@pytest.mark.parametrize("fn", [Mul, OnlyFirst])
def test_a_step_between_forward_and_backward_raises(fn, suffix):
    loaded = converted(lambda x, w: fn.apply(x, w), (rand(3), rand(3)), suffix, backend="portable")
    for needs_grad in (True, False, True):
        x, w = rand(3), torch.randn(3, requires_grad=needs_grad)
        y = loaded(x, w)
        y.sum().backward(retain_graph=True)
        assert_equal(x.grad, w.detach())
        assert (w.grad is None) == (fn is OnlyFirst or not needs_grad)
        with torch.no_grad():
            w.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(y.sum(), x)


@each_format
def test_overwriting_a_saved_output_raises(suffix):
    loaded, x = converted(lambda x: Exp.apply(x), rand(3), suffix, backend="portable"), rand(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loaded(x).add_(1).sum().backward()


def test_a_saved_copy_is_not_taken_for_the_input():
    def forward(ctx, x):
        ctx.save_for_backward(x.contiguous())
        return x * x

    fn = function(forward, lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])
    loaded, x = converted(lambda x: fn.apply(x), rand(2, 3), ".pt", backend="portable"), rand(3, 2)
    copied, same = x.t() * 1, x * 1
    from_copy, from_same = loaded(copied), loaded(same)
    copied.zero_(), same.zero_()
    assert_equal(torch.autograd.grad(from_copy.sum(), x)[0], 2 * x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_same.sum().backward()


@each_format
@pytest.mark.parametrize("fn", [Mul, OnlyFirst, KeptFirst])
def test_a_second_derivative_by_another_input_raises(fn, suffix):
    loaded = converted(lambda x, w: fn.apply(x, w) + (x * w).sin(), (rand(2), rand(2)), suffix, backend="portable")
    x, w = rand(2), rand(2)
    (slope,) = torch.autograd.grad(loaded(x, w).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="_backward is not implemented"):
        torch.autograd.grad(slope.square().sum(), w)


@each_format
def test_a_third_derivative_raises(suffix):
    loaded, x = converted(lambda x: Exp.apply(x), rand(2), suffix, backend="portable", order=2), rand(2)
    weights = torch.tensor([1.0, -1.0])
    (first,) = torch.autograd.grad(loaded(x) @ weights, x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    assert_equal(second, x.exp() * weights)
    with pytest.raises(RuntimeError, match="linalg_eigh"):
        torch.autograd.grad(second.sum(), x)
    with pytest.raises(RuntimeError, match="linalg_eigh"):
        loaded(x).backward(torch.tensor([torch.inf, 1.0]))


def without_grad(x):
    with torch.no_grad():
        scale = x * 3
    return scale * x


def written_through_data(x):
    y = x * 3
    y.data.mul_(2)
    return y + x


def with_dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 3


TRANSFORMS = [
    with_dual,
    lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    lambda model, x: torch.func.hessian(lambda x: model(x).sum())(x),
    lambda model, x: torch.func.grad(lambda x: torch.func.grad(lambda y: model(y).sum())(x).sum())(x),
    lambda model, x: torch.func.grad(lambda x: torch.func.grad(lambda y: (model(x * 1) * y).sum())(x).sum())(x),
]


@each_format
@pytest.mark.parametrize("model", [lambda x: Doubling.apply(x) * x, lambda x: x.detach() * x, without_grad])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_forward_mode_and_nested_transforms_are_exact_or_raise(model, suffix):
    loaded, x = converted(model, rand(2), suffix, backend="portable"), torch.tensor([0.2, 1.7])
    assert_equal(torch.func.grad(lambda x: loaded(x).sum())(x), torch.func.grad(lambda x: model(x).sum())(x))
    for transform in TRANSFORMS:
        expected = transform(model, x)
        try:
            actual = transform(loaded, x)
        except (RuntimeError, torch.jit.Error):
            continue
        assert_equal(actual, expected)


def test_forward_mode_through_a_hidden_write_raises():
    with pytest.raises(RuntimeError, match="forward AD"):
        with_dual(converted(written_through_data, rand(2), ".pt2"), torch.ones(2))


@each_format
def test_random_numbers_of_a_backward_are_drawn_in_backward(suffix):
    fn = function(lambda ctx, x: x.round(), lambda ctx, grad: grad * (torch.rand_like(grad) > 0.5))

    def use(model):
        torch.manual_seed(1)
        x = torch.ones(16, requires_grad=True)
        loss = torch.nn.functional.dropout(model(x), 0.2).sum()
        return [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]

    assert_equal(use(converted(lambda x: fn.apply(x), rand(16), suffix)), use(fn.apply))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.save_for_backward(x, bound)
        return (x / bound).round() * bound

    @staticmethod
    def backward(ctx, grad):
        x, bound = ctx.saved_tensors
        return grad * (x.abs() < bound), None


class Observer(torch.nn.Module):
    def __init__(self, update, apply):
        super().__init__()
        self.register_buffer("bound", torch.ones(()))
        self.update, self.use = update, apply

    def forward(self, x):
        self.update(self.bound, x.detach().abs().max())
        return self.use(x, self.bound)


def through_data(bound, peak):
    bound.data.mul_(0.5).add_(0.5 * peak)


def as_new_data(bound, peak):
    bound.data = (bound + peak) / 2


def with_a_new_version(bound, peak):
    bound.mul_(0.5).add_(0.5 * peak)


def two_forwards(model):
    first, second = torch.tensor([0.5, 2.0, 3.0], requires_grad=True), torch.tensor([9.0, 1.0, 1.0])
    (model(first) - model(second)).sum().backward()
    return first.grad, model.bound


@each_format
@pytest.mark.parametrize("update", [through_data, as_new_data])
@pytest.mark.parametrize("apply", [Clipped.apply, torch.div, lambda x, bound: x / bound.view(1)])
def test_backward_sees_what_the_next_call_writes_through_data(update, apply, suffix):
    model = Observer(update, apply)
    assert_equal(two_forwards(converted(model, rand(3), suffix)), two_forwards(model))


@each_format
@pytest.mark.parametrize("apply", [Clipped.apply, torch.div])
def test_backward_raises_after_the_next_call_has_overwritten_what_it_saved(apply, suffix):
    model = Observer(with_a_new_version, apply)
    for each in (converted(model, rand(3), suffix), model):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            two_forwards(each)


class ClampsAfterwards(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.2, 0.9]))

    def forward(self, x):
        y = Spike.apply(self.weight) * x * self.weight
        self.weight.data.clamp_(-0.95, 0.95)
        return y


@each_format
def test_a_write_that_is_idle_on_the_example_counts_later(suffix, tmp_path):
    gw.ship(ClampsAfterwards(), rand(3), path := tmp_path / f"model{suffix}")
    code = """
    import sys, torch, gradwright as gw
    model, x = gw.load(sys.argv[1]), torch.ones(3, requires_grad=True)
    model.weight.data[0] = 3
    model(x).sum().backward()
    print([model.weight.grad.tolist(), x.grad.tolist()])
    """
    model, x = ClampsAfterwards(), torch.ones(3, requires_grad=True)
    model.weight.data[0] = 3
    model(x).sum().backward()
    assert_equal(eval(run_python(code, path)), [model.weight.grad.tolist(), x.grad.tolist()], rtol=1e-5, atol=1e-6)
