"""The rules that need more than one ordinary call. Those that need only one are tested in tests/contract/."""

import pytest
import torch
from support import function, rand

import gradwright as gw


def faults(fn, *args):
    return [(f.code, f.cause.text) for f in gw.check(fn, args).findings if f.severity != "note"]


@pytest.mark.parametrize(("outputs", "fate"), [(1, "until the garbage collector runs"), (2, "doesn't free them")])
def test_a_leak_is_measured(outputs, fate):
    def forward(ctx, x):
        ctx.kept = tuple(x.exp() for _ in range(outputs))
        return ctx.kept

    fn = function(forward, lambda ctx, *grads: sum(grads) * ctx.kept[0])
    finding = gw.check(fn, rand(256)).findings[0]
    assert (
        finding.kind == "leak" and f"Measured: {outputs * 1.024:.3g} kB" in finding.message and fate in finding.message
    )


def test_each_kept_tensor_gets_its_verdict_and_bytes():
    def forward(ctx, x, w):
        y = (x * w).exp()
        ctx.save_for_backward(w)
        ctx.x, ctx.mask, ctx.y = x, x > 0, y
        return y

    fn = function(forward, lambda ctx, g: (g * ctx.y * ctx.saved_tensors[0], g * ctx.y * ctx.x))
    assert (
        "Kept for backward:\n"
        "  saved w   input         40 bytes  right\n"
        "  ctx.x     input         40 bytes  a change in place goes unnoticed: use save_for_backward\n"
        "  ctx.mask  intermediate  10 bytes  safe, but checkpointing and offloading miss it\n"
        "  ctx.y     output        40 bytes  leaks: use save_for_backward\n"
    ) in str(gw.check(fn, (rand(10), rand(10))))


def test_an_input_that_is_saved_too_is_safe_on_ctx():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.x = x
        return x * x

    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0] + ctx.x)

    assert faults(function(forward, backward), rand(3)) == []


def test_a_second_backward_that_differs_or_fails():
    def forward(ctx, x):
        ctx.gain = 2.0
        return 2 * x

    def decays(ctx, grad):
        result = grad * ctx.gain
        ctx.gain *= 0.5
        return result

    def deletes(ctx, grad):
        result = grad * ctx.gain
        del ctx.gain
        return result

    assert faults(function(forward, decays), rand(3)) == [("GW207", "ctx.gain *= 0.5")]
    assert faults(function(forward, deletes), rand(3)) == [("GW207", "result = grad * ctx.gain")]


MASK, STACK = None, []


class InAGlobal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        global MASK
        MASK = x > 0
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad * MASK


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        Reverse.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * Reverse.strength, None


class ShapeOnClass(torch.autograd.Function):
    @classmethod
    def forward(cls, ctx, x):
        cls.shape = x.shape
        return x.sum()

    @classmethod
    def backward(cls, ctx, grad):
        return grad.expand(cls.shape)


class OnAStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        STACK.append(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * STACK[-1]


class Counts(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Counts.calls += 1
        Counts.last = x.detach()
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    ("fn", "rest", "line"),
    [
        (InAGlobal, (), "MASK = x > 0"),
        (Reverse, (0.5,), "Reverse.strength = strength"),
        (Reverse, (2,), "Reverse.strength = strength"),
        (ShapeOnClass, (), "cls.shape = x.shape"),
        (OnAStack, (), "def forward(ctx, x):"),
        (Counts, (), None),
    ],
)
def test_state_between_calls_is_found_and_put_back(fn, rest, line):
    before = dict(vars(fn))
    assert faults(fn, rand(4, 5), *rest) == [("GW208", line)] * bool(line)
    assert dict(vars(fn)) == before and MASK is None and STACK == []


def test_a_view_of_a_transposed_input():
    def forward(ctx, x, y):
        return x * 2 + y.view(-1).view(y.shape)

    (finding,) = gw.check(function(forward, lambda ctx, g: (2 * g, g)), (rand(2, 3), rand(2, 3))).findings
    assert "when y is not contiguous" in finding.message and "y.view(-1)" in finding.cause.text


def test_a_kernel_that_ignores_strides():
    def raw(tensor):
        return tensor.as_strided(tensor.shape, tensor.contiguous().stride())

    in_forward = gw.check(function(lambda ctx, x: 2 * raw(x), lambda ctx, g: 2 * g), rand(2, 3)).findings
    assert [(f.severity, "silently gives other numbers" in f.message) for f in in_forward] == [("error", True)]
    in_backward = gw.check(function(lambda ctx, x: 2 * x, lambda ctx, g: 2 * raw(g)), rand(2, 3)).findings
    assert "incoming gradient is expanded" in in_backward[0].message


def test_an_unused_output_whose_gradient_is_none():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x, 3 * x

    def backward(ctx, first, second):
        return 2 * first + 3 * second

    assert faults(function(forward, backward), rand(3)) == [("GW215", "return 2 * first + 3 * second")]


def test_a_slip_in_needs_input_grad():
    def backward(ctx, grad):
        grad_a = grad if ctx.needs_input_grad[0] else None
        grad_b = -grad if ctx.needs_input_grad[0] else None
        return grad_a, grad_b

    ((code, line),) = faults(function(lambda ctx, a, b: a - b, backward), rand(3), rand(3))
    assert code == "GW216" and line.startswith("grad_b = ")


def save_then(forward):
    def run(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    return run


def test_nan_is_traced_to_its_line():
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        unit = x / x.abs()
        return grad * unit

    fn = function(save_then(torch.abs), backward)
    assert faults(fn, torch.tensor([1.0, 0.0])) == [("GW214", "unit = x / x.abs()")]
    elsewhere = gw.check(fn, torch.tensor([1.0, 2.0]))
    assert elsewhere.ok and "not in the example" in elsewhere.findings[0].message


def test_overflow_in_the_given_precision():
    fn = function(
        save_then(torch.nn.functional.softplus),
        lambda ctx, g: g * ctx.saved_tensors[0].exp() / (1 + ctx.saved_tensors[0].exp()),
    )
    assert [code for code, _ in faults(fn, torch.tensor([1.0, 100.0]))] == ["GW214"]


def test_what_forward_or_calculus_causes_is_no_fault():
    root = function(save_then(torch.sqrt), lambda ctx, g: g / (2 * ctx.saved_tensors[0].sqrt()))
    assert faults(root, torch.tensor([1.0, 0.0, 4.0, 2.0, -1.0])) == []


def test_a_placeholder_is_pointed_to_late():
    def forward(ctx, x, signal):
        ctx.save_for_backward(signal)
        return x.clone()

    fn = function(forward, lambda ctx, g: (ctx.saved_tensors[0].clone(), None))
    assert [f for f in gw.check(fn, (rand(3), torch.zeros(3))).findings if "gw.Late()" in f.help]


def test_an_attribute_that_is_attached_later_is_pointed_to_late():
    def forward(ctx, x, carrier):
        ctx.carrier = carrier
        return x.clone()

    fn = function(forward, lambda ctx, g: (ctx.carrier.error, None))
    assert "gw.Late()" in gw.check(fn, (rand(3), torch.ones(3))).findings[0].help


def test_a_function_that_uses_late():
    def forward(ctx, x, late):
        ctx.late = late
        return x.clone()

    fn, late = function(forward, lambda ctx, g: (g * ctx.late.get(), None)), gw.Late()
    assert "its Late is not set" in gw.check(fn, (rand(3), late)).findings[0].message
    late.set(torch.randn(3))
    assert [finding.kind for finding in gw.check(fn, (rand(3), late)).findings] == ["surrogate"]


@pytest.mark.parametrize(
    ("forward", "backward", "code", "words"),
    [
        (lambda ctx, x: x @ torch.ones(7), lambda ctx, g: g, "GW215", "forward fails on the example"),
        (lambda ctx, x: x * 2, lambda ctx, g: ctx.saved_tensors[0], "GW215", "backward fails on the example"),
        (lambda ctx, x: [x * 2], lambda ctx, g: g, "GW212", "in a list or dict"),
        (lambda ctx, x: x.long(), lambda ctx, g: g, "GW212", "only torch.int64"),
        (lambda ctx, x: x * 2, lambda ctx, g: (g, g), "GW209", "returns 2 values"),
    ],
)
def test_a_function_that_cannot_run_gets_one_finding(forward, backward, code, words):
    report = gw.check(function(forward, backward), rand(3))
    (finding,) = report.findings
    assert finding.code == code and words in finding.message and "not checked" in str(report)
    assert report.compatibility() == []


def test_legacy():
    class Old(torch.autograd.Function):
        def __init__(self):
            self.gain = 2

        def forward(self, x):
            return x * self.gain

    assert faults(Old, rand(3)) == faults(Old(), rand(3)) == [("GW211", "def forward(self, x):")]
