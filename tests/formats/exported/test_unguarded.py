"""What `torch.export` would silently fix: autograd's flags, strides, identity, and what backward has saved."""

import pytest
import torch
from exported_support import exported, reloaded
from support import Spike, assert_equal, assert_matches, function, line_of, rand

import gradwright as gw


class Binary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.2]), requires_grad=False)

    def forward(self, x):
        return x * (Spike.apply(self.weight) if self.weight.requires_grad else self.weight.sign())


def test_a_weight_that_is_unfrozen_later_takes_the_other_side():
    model = Binary()
    loaded = exported(model, rand(2))
    for trainable in (False, True):
        assert_matches(loaded.requires_grad_(trainable), model.requires_grad_(trainable), rand(2))


def by_flag(x):
    hidden = x * 2
    return Spike.apply(hidden) if hidden.requires_grad else hidden.sin()


def by_mode(x):
    return Spike.apply(x) if torch.is_grad_enabled() else x.sin()


@pytest.mark.parametrize("model", [by_flag, by_mode])
def test_autograd_is_asked_at_each_call(model):
    program = gw.export(model, rand(3))
    loaded = reloaded(program)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for x in (rand(4), torch.randn(4)):
            with mode():
                assert_equal(loaded(x), model(x))
    # Decomposing runs without gradients, and must not take its own answers for good.
    assert_matches(reloaded(program, decomposed=True), model, rand(4))


def test_a_forward_that_depends_on_needs_input_grad_follows_it():
    fn = function(lambda ctx, x: x.round() if ctx.needs_input_grad[0] else x.floor())
    loaded, x = exported(lambda x: fn.apply(x), rand(3)), torch.tensor([0.7, 1.2])
    assert_equal(loaded(x), x.floor())
    assert_matches(loaded, fn.apply, x.requires_grad_())


def test_a_gradient_that_depends_on_needs_input_grad_is_guarded():
    def backward(ctx, grad):
        return grad * (2 if ctx.needs_input_grad[1] else 3), grad

    fn = function(lambda ctx, x, y: x + y, backward)
    loaded = exported(lambda x, y: fn.apply(x, y), rand(3), torch.randn(3))
    assert_matches(loaded, fn.apply, rand(3), torch.randn(3))
    with pytest.raises(RuntimeError, match="the same inputs of Custom need a gradient"):
        loaded(rand(3), rand(3))
    with torch.no_grad():
        assert_equal(loaded(x := rand(3), x), 2 * x)


def test_an_answer_about_strides_is_guarded_where_it_matters():
    loaded = exported(lambda x: x * (2 if x.is_contiguous() else 3), rand(2, 3))
    assert_equal(loaded(x := rand(4, 3)), 2 * x)
    with pytest.raises(AssertionError, match=r"x.is_contiguous\(\)"):
        loaded(rand(3, 2).t())

    def harmless(x):
        if not x.is_contiguous():
            x = x.contiguous()
        return x * 2

    assert_matches(exported(harmless, rand(2, 3)), harmless, rand(3, 2).t().detach().requires_grad_())


def test_whether_two_inputs_are_one_tensor_is_guarded():
    def model(a, b):
        return a * 2 if a is b else a - b

    x, y = rand(3), rand(3)
    for example, other in [((x, y), (x, x)), ((x, x), (x, y))]:
        loaded = exported(model, *example)
        assert_equal(loaded(*example), model(*example))
        with pytest.raises(AssertionError, match="Guard failed: a is"):
            loaded(*other)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.first(x) if x.sum() > 0 else self.second(x)


def test_a_layer_on_the_other_side_of_a_branch_gets_no_zeros():
    with pytest.raises(gw.Unsupported, match="zeros where eager gives None") as refusal:
        gw.export(Experts(), torch.ones(3, 2))
    assert "if x.sum() > 0" in line_of(refusal.value.findings[0])

    model = Experts().requires_grad_(False)
    loaded = exported(model, torch.ones(3, 2))
    assert_matches(loaded, model, rand(3, 2))
    loaded.second.weight.requires_grad_()
    assert loaded(-torch.ones(3, 2)).requires_grad
    with pytest.raises(RuntimeError, match="used only on the side of this branch that isn't taken"):
        loaded(torch.ones(3, 2))


def test_a_gradient_that_is_none_for_some_values_goes_native():
    def forward(ctx, x, y):
        ctx.save_for_backward(x)
        return x + y

    fn = function(forward, lambda ctx, grad: (grad, grad if ctx.saved_tensors[0].sum() > 0 else None))
    loaded = exported(lambda x, y: fn.apply(x, y), torch.ones(2, requires_grad=True), rand(2))
    x, y = -torch.ones(2, requires_grad=True), rand(2)
    loaded(x, y).sum().backward()
    assert y.grad is None


def test_what_is_overwritten_gets_zeros():
    def model(x, y):
        return (x * 2).copy_(y)

    x, y = rand(3), rand(3)
    exported(model, x, y)(x, y).sum().backward()
    assert_equal(x.grad, torch.zeros(3))


def test_a_backward_that_raises_in_eager_raises_in_the_file():
    def model(x):
        y = x.sigmoid()
        y += 1
        return y

    y = exported(model, rand(3))(x := rand(3))
    assert_equal(y, model(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def clamped_after_use(x):
    hidden = x * 2
    y = hidden.square()
    hidden.data.clamp_(-100, 100)
    return y + hidden


@pytest.mark.parametrize("vjp", [False, True])
def test_a_hidden_write_to_a_saved_tensor_is_guarded(vjp):
    loaded, more = exported(clamped_after_use, rand(2), vjp=vjp), [torch.ones(2)] * vjp
    x = torch.tensor([1.0, 70.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="this write changes no value that backward needs"):
        loaded(x, *more)
    if not vjp:
        assert_equal(loaded(x.detach()), clamped_after_use(x))
        with pytest.raises(gw.Unsupported) as refusal:
            gw.export(clamped_after_use, x)
        assert line_of(refusal.value.findings[0]) == "hidden.data.clamp_(-100, 100)"


def test_a_hidden_write_to_what_nothing_has_saved_is_exact():
    def model(x):
        hidden = x.tanh()
        hidden.data = hidden.data.sign()
        other = x * 2
        other.data.round_()
        return hidden * other

    assert_matches(exported(model, rand(5)), model, rand(5))


def test_attention_takes_the_same_tensor_twice_or_two_tensors():
    class Cross(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(4, 2)

        def forward(self, query, memory):
            return self.attention(query, memory, memory)[0]

    model = Cross()
    loaded, x = exported(model, rand(3, 4), rand(5, 4)), rand(6, 4)
    assert_equal(loaded(x, x), model(x, x))
