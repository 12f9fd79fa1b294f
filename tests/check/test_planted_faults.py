"""Each check finds a planted fault on an example that would let it pass by comparing nothing."""

import json

import pytest
import torch
from support import function, rand
from torch import nn

import gradwright as gw


def saving(forward, backward):
    """A Function whose backward gets the incoming gradients, and then forward's arguments."""

    def save(ctx, *args):
        ctx.save_for_backward(*(arg if isinstance(arg, torch.Tensor) else None for arg in args))
        ctx.others = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        return forward(*args)

    def load(ctx, *grads):
        return backward(*grads, *(t if o is None else o for t, o in zip(ctx.saved_tensors, ctx.others, strict=True)))

    return function(save, load)


def problems(report):
    return {finding.code for finding in report.findings if finding.severity != "note"}


def checked(report):
    return json.loads(report.to_json())["checked"]


def dead():
    return (-1 - torch.rand(2, 3)).requires_grad_()


def at_the_target():
    target = torch.randn(5)
    return target.clone().requires_grad_(), target


def zero_layer():
    layer = nn.Linear(3, 3)
    nn.init.zeros_(layer.weight)
    return rand(2, 3), layer


GATE = (lambda x, gate: x * gate, lambda g, x, gate: g * gate)
# The forward, the right gradient for x, and an example on which that is zero.
ZEROS = {
    "stationary point": (lambda x, t: (x - t).square().sum(), lambda g, x, t: 2 * g * (x - t), at_the_target),
    "flat to second order": (lambda x, t: (x - t) ** 3, lambda g, x, t: 3 * g * (x - t) ** 2, at_the_target),
    "dead unit": (lambda x, _: x.relu(), lambda g, x, _: g * (x > 0), lambda: (dead(), 1)),
    "saturated": (lambda x, n: x.clamp(-n, n), lambda g, x, n: g * (x.abs() < n), lambda: (5 * dead(), 1)),
    "closed gate": (*GATE, lambda: (rand(4), torch.zeros(4))),
    "empty mask": (*GATE, lambda: (rand(4), torch.zeros(4, dtype=torch.bool))),
    "factor of zero": (*GATE, lambda: (rand(4), 0.0)),
    "layer of zeros": (lambda x, layer: layer(x), lambda g, x, layer: g @ layer.weight, zero_layer),
}


@pytest.mark.parametrize("case", ZEROS)
@pytest.mark.parametrize("fault", [None, lambda grad: 1.01 * grad, lambda grad: None], ids=["right", "1%", "None"])
def test_a_gradient_that_is_zero_on_the_example(case, fault):
    forward, gradient, example = ZEROS[case]
    report = gw.check(saving(forward, lambda *a: (fault(gradient(*a)) if fault else gradient(*a), None)), example())
    assert problems(report) == ({"GW216"} if fault else set()), report
    assert ("right" in checked(report)) == (fault is None)


def test_a_forgotten_gate_is_no_surrogate():
    assert problems(gw.check(saving(GATE[0], lambda g, x, gate: (g, None)), (rand(4), torch.zeros(4)))) == {"GW216"}


def test_one_output_behind_a_closed_gate():
    fn = saving(lambda x, gate: (2 * x, x * gate), lambda g, h, x, gate: (2 * g - h * gate, None))
    assert "through output 1 has the wrong sign" in str(gw.check(fn, (rand(4), torch.zeros(4))))


def raises(*args):
    raise ValueError("no backward")


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (saving(GATE[0], lambda g, x, n: (5 * g * n, None)), (torch.ones(3), 0)),
        (saving(torch.sin, raises), torch.randn(3)),
        (saving(torch.log, lambda g, x: -g / x), -1 - torch.rand(3)),
        (saving(torch.sin, lambda g, x: g * torch.nan), torch.randn(3)),
        (saving(torch.floor, lambda g, x: g * torch.nan), torch.randn(3)),
        (saving(lambda x: x * torch.inf, lambda g, x: g), torch.randn(3)),
        (saving(lambda x: x.to("meta"), lambda g, x: torch.zeros_like(x)), torch.randn(3)),
    ],
)
def test_nothing_to_compare_is_said(fn, args):
    report = gw.check(fn, args)
    assert not report.ok and checked(report) == "the gradient was not checked", report


def test_only_what_was_compared_is_listed():
    fn = saving(lambda x, unused, empty: 2 * x, lambda g, *_: (2 * g, None, None))
    report = gw.check(fn, (rand(3), rand(3), rand(0)))
    assert checked(report) == "gradient for args[0] right to 1e-4 on float64 inputs"
    assert report.ok and "nothing was verified of Custom's gradient for args[1]" in str(report)
    report = gw.check(saving(torch.floor, lambda g, x: 0 * g), rand(3))
    assert report.ok and checked(report) == "the gradient was not checked"


def keeps_state(scale):
    kept = {}

    def forward(ctx, x):
        kept["x"] = x.detach().clone()
        return scale * x.relu().square()

    return function(forward, lambda ctx, g: scale * 2 * g * kept["x"].relu())


def wears_out(scale):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x.relu()

    def backward(ctx, g):
        ctx.scale *= 2
        return g * (ctx.saved_tensors[0] > 0) * ctx.scale / 2

    return function(forward, backward)


def assumes_a_layout(scale):
    def backward(g, x):
        return scale * 2 * g * x.as_strided(x.shape, (x.shape[1], 1)).relu()

    return saving(lambda x: scale * x.relu().square(), backward)


@pytest.mark.parametrize(("make", "code"), [(keeps_state, "GW208"), (wears_out, "GW207"), (assumes_a_layout, "GW213")])
@pytest.mark.parametrize("hidden_by", ["zeros", "tiny values"])
def test_rules_that_compare_two_runs(make, code, hidden_by):
    x = torch.tensor([[1.0, -2.0, -0.5], [0.7, 1.5, -1.0]])
    report = gw.check(make(1.0), -x.abs()) if hidden_by == "zeros" else gw.check(make(1e-12), x)
    assert code in problems(report), report


def test_second_derivatives_on_a_dead_example():
    fn = saving(lambda x: x.relu().square(), lambda g, x: 2 * g * x.detach().relu())
    assert problems(gw.check(fn, dead(), order=2)) == {"GW218"}


def test_the_last_of_many_inputs_is_frozen_too():
    def backward(ctx, g):
        return *[g] * 7, g if ctx.needs_input_grad[0] else None

    report = gw.check(function(lambda ctx, *xs: sum(xs), backward), [rand(2) for _ in range(8)])
    assert "gradient for xs[7] is None when no input but" in str(report)


def test_the_last_of_many_outputs_is_used_alone_too():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return tuple(2 * x for _ in range(6))

    def backward(ctx, *grads):
        return None if all(g is None for g in grads[:5]) else 2 * sum(g for g in grads if g is not None)

    assert "wrong when only output 5 is used" in str(gw.check(function(forward, backward), rand(2)))


def test_a_jvp_with_many_outputs():
    fn = function(lambda ctx, x: tuple(2 * x for _ in range(8)), lambda ctx, *grads: 2 * sum(grads))
    fn.jvp = staticmethod(lambda ctx, dx: tuple(3 * dx for _ in range(8)))
    assert problems(gw.check(fn, rand(2))) == {"GW217"}


@pytest.mark.slow
def test_a_vmap_rule_that_mixes_up_the_batch():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: 2 * grad)
        vmap = staticmethod(lambda info, dims, x: (2 * x.flip(0), 0))

    notes = [note.message for note in gw.check(Double, rand(3)).compatibility()]
    assert "torch.func.vmap: no (it gives other numbers)" in notes
