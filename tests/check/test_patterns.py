"""What the report says about a wrong gradient, and which differences are surrogates."""

import pytest
import torch
from support import Spike, function, rand

import gradwright as gw


def saving(forward, backward):
    """A Function whose backward gets the gradient and then the inputs."""

    def save(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    return function(save, lambda ctx, *grads: backward(*grads, *ctx.saved_tensors), "Fn")


def said(fn, *args, **options):
    return [(f.severity, f.kind, f.message.removeprefix("Fn's ")) for f in gw.check(fn, args, **options).findings]


SQUARE, ROW = (4, 4), (4,)
MISTAKES = {
    "has the wrong sign": (torch.cos, lambda g, x: g * x.sin(), [ROW]),
    "is 0.5 times the true one": (torch.square, lambda g, x: g * x, [ROW]),
    "is swapped with that for inputs[1]": (torch.mul, lambda g, a, b: (g * a, g * b), [ROW, ROW]),
    "is transposed": (lambda x: 2 * x.T, lambda g, x: 2 * g, [SQUARE]),
    "is reshaped where it should be transposed": (lambda x: 2 * x.T, lambda g, x: 2 * g.reshape(x.shape), [(2, 3)]),
    "is missing a transpose of inputs[1]": (torch.matmul, lambda g, a, b: (g @ b, a.T @ g), [SQUARE, SQUARE]),
    "is missing the sum over dimension 0": (torch.add, lambda g, b, x: (g[0], g), [ROW, (3, 4)]),
    "is 3 times too small: a mean": (torch.add, lambda g, b, x: (g.mean(0), g), [ROW, (3, 4)]),
    "has the last two dimensions": (torch.add, lambda g, b, x: (g.sum(1), g), [ROW, SQUARE]),
    "ignores the incoming gradient": (torch.sin, lambda g, x: x.cos(), [ROW]),
    "is None, but the output depends on inputs[0]": (torch.mul, lambda g, a, b: (None, g * a), [ROW, ROW]),
    "is not proportional to the incoming gradient": (torch.sin, lambda g, x: (g * x.cos()).clamp(-0.1, 0.1), [ROW]),
    "is wrong: at inputs[0][": (torch.tanh, lambda g, x: g * (1 - x.tanh()), [ROW]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_the_mistake_is_named(words):
    forward, backward, shapes = MISTAKES[words]
    severity, kind, message = said(saving(forward, backward), *(rand(*shape) for shape in shapes))[0]
    assert (severity, kind) == ("error", "wrong-gradient") and message.startswith(f"gradient for inputs[0] {words}")


def test_a_missing_conjugate():
    fn = saving(torch.square, lambda g, z: 2 * g * z)
    assert "is missing a complex conjugate" in said(fn, rand(4, dtype=torch.complex64))[0][2]


def test_the_entry_that_is_shown_is_true():
    fn = saving(torch.square, lambda g, x: 2 * g * x.clamp(max=2))
    message = said(fn, torch.tensor([1.0, 3.0, -1.0]))[0][2]
    assert message.endswith("at inputs[0][1] = 3, the slope of output[1] is 6, and backward gives 4")


def test_the_line_is_the_one_that_computes_the_gradient():
    def backward(ctx, grad):
        grad_a = grad
        grad_b = grad
        return grad_a, grad_b

    (finding,) = gw.check(function(lambda ctx, a, b: a - b, backward), (rand(3), rand(3))).findings
    assert finding.cause.text == "grad_b = grad" and "for b has the wrong sign" in finding.message


def test_a_fault_at_exact_values_only():
    fn = saving(torch.prod, lambda g, x: (g * x.prod() / x).nan_to_num(0.0))
    assert said(fn, torch.tensor([2.0, 0.0, 3.0]))[0][:2] == ("error", "wrong-gradient")


SURROGATES = {
    "round": torch.round,
    "eight bits": lambda x: (x * 127).round() / 127,
    "sign, with rounding noise": lambda x: x + (x.sign() - x),
    "stochastic rounding": lambda x: (x + torch.rand_like(x)).floor(),
    "one-hot": lambda x: (x == x.amax(1, keepdim=True)).to(x.dtype),
    "far threshold": lambda x: (x > 15).float(),
    "identity": lambda x: x.view_as(x),
    "identity in float32": lambda x: x.float().clone(),
}


@pytest.mark.parametrize("forward", SURROGATES.values(), ids=SURROGATES)
def test_surrogates_are_notes(forward):
    assert [finding[:2] for finding in said(saving(forward, lambda g, x: -g * x.cos()), rand(4, 5))] == [
        ("note", "surrogate")
    ]


NO_EXCUSE = {
    "relu without its mask": (torch.relu, lambda: rand(20)),
    "relu, flat on the example": (torch.relu, lambda: -1 - rand(20).abs()),
    "hardtanh, flat on the example": (torch.nn.functional.hardtanh, lambda: 2 + rand(20).abs()),
    "steps on a slope": (lambda x: x.round() + 0.01 * x, lambda: rand(20)),
    "float32 inside": (lambda x: x.float().sigmoid().double(), lambda: rand(20)),
    "float32, with a small slope": (lambda x: 1 + 1e-3 * x.float(), lambda: rand(20)),
}


@pytest.mark.parametrize("name", NO_EXCUSE)
def test_a_forward_with_a_slope_is_no_excuse(name):
    forward, make = NO_EXCUSE[name]
    fn = saving(forward, lambda g, x: g)
    assert said(fn, make())[0][:2] == ("error", "wrong-gradient")
    assert {finding[:2] for finding in said(fn, make(), surrogate=True)} == {("note", "surrogate")}


def test_the_identity_on_the_example_only_is_no_excuse():
    assert said(saving(torch.relu, lambda g, x: -g), 1 + rand(9).abs())[0][:2] == ("error", "wrong-gradient")


def test_a_float32_mean_of_many_elements_is_not_taken_for_steps():
    fn = saving(lambda x: x.float().abs().mean(), lambda g, x: -g * x.sign() / x.numel())
    assert not gw.check(fn, rand(400, 500)).ok


def test_a_surrogate_for_one_input_does_not_excuse_another():
    fn = saving(lambda x, bias: x.round() + bias, lambda g, x, bias: (g, -g))
    assert [finding[:2] for finding in said(fn, rand(9), rand(9))] == [
        ("error", "wrong-gradient"),
        ("note", "surrogate"),
    ]


def test_a_gradient_for_an_input_that_does_not_matter():
    fn = saving(lambda x, unused: x.sin(), lambda g, x, unused: (g * x.cos(), g))
    assert "doesn't depend on inputs[1]" in said(fn, rand(3), rand(3))[0][2]
    assert not gw.check(fn, (rand(3), rand(3))).ok


def test_a_flat_example_proves_little_and_says_so():
    fn = saving(torch.relu, lambda g, x: g * (x > 0))
    assert [finding[:2] for finding in said(fn, -1 - rand(5).abs())] == [("note", "undecided")]


def test_a_spike_is_ok():
    report = gw.check(Spike, rand(20))
    assert report.ok and [finding.kind for finding in report.findings] == ["surrogate"]


def test_a_backward_that_reads_a_rounded_copy_is_held_to_that_precision():
    def forward(ctx, x):
        ctx.save_for_backward(x.bfloat16())
        return x * x

    assert gw.check(function(forward, lambda ctx, g: 2 * g * ctx.saved_tensors[0]), rand(20)).ok
    assert not gw.check(function(forward, lambda ctx, g: 2.2 * g * ctx.saved_tensors[0]), rand(20)).ok


class Product(torch.autograd.Function):
    @staticmethod
    def forward(a, b, slip):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.slip = inputs[2]

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a, None

    @staticmethod
    def jvp(ctx, da, db, _):
        a, b = ctx.saved_tensors
        return da * b + ctx.slip * db * a


def test_jvp():
    assert not gw.check(Product, (rand(5), rand(5), 1.0)).findings
    (finding,) = gw.check(Product, (rand(5), rand(5), 1.001)).findings
    assert finding.kind == "wrong-gradient" and "jvp is wrong for a change in b" in finding.message


def test_a_saved_intermediate_is_a_note_and_with_order_2_an_error():
    def forward(ctx, x):
        slope = x.cos()
        ctx.save_for_backward(slope)
        return x.sin()

    fn = function(forward, lambda ctx, g: g * ctx.saved_tensors[0], "Fn")
    message = "second derivatives are silently wrong: backward reads saved slope, which has no graph back to x"
    assert said(fn, rand(4)) == [("note", "compatibility", message)]
    assert said(fn, rand(4), order=2) == [("error", "wrong-gradient", message)]
    assert gw.check(fn, rand(4)).findings[0].cause.text == "ctx.save_for_backward(slope)"


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [(torch.sin, lambda g, x: g * x.cos()), (torch.relu, lambda g, x: g * (x > 0)), (torch.neg, lambda g, x: -g)],
)
def test_right_higher_derivatives(forward, backward, order):
    assert said(saving(forward, backward), rand(9), order=order) == []


def test_second_derivatives_that_are_nan():
    fn = saving(lambda x: x.relu() ** 2, lambda g, x: 2 * g * (x.square() * (x > 0)).sqrt())
    assert said(fn, rand(9)) == [] and "NaN" in said(fn, rand(9), order=2)[0][2]


def test_once_differentiable_is_loud_and_so_no_note():
    fn = function(lambda ctx, x: 2 * x, torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g), "Fn")
    assert said(fn, rand(3)) == []
    assert "once_differentiable" in said(fn, rand(3), order=2)[0][2]
