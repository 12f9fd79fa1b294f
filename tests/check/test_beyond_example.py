"""Faults that the example alone would hide, and right Functions that it would make look wrong."""

import pytest
import torch
import torch.nn.functional as F
from support import function, rand

import gradwright as gw


def plain(forward, backward):
    """`backward` gets the incoming gradient and the inputs."""

    def run(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    return function(run, lambda ctx, grad: backward(grad, *ctx.saved_tensors))


def found(fn, *args):
    """Less the note on second derivatives."""
    return [(f.code, f.severity) for f in gw.check(fn, args).findings if f.code != "GW218"]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


ERROR, WARNING, NOTE = ([("GW216", severity)] for severity in ("error", "warning", "note"))


@pytest.mark.parametrize(
    ("forward", "backward", "start", "expected"),
    [
        (torch.mul, lambda g, x, w: (g * w, (g * x).sum(0)), torch.ones(5), []),
        (torch.mul, lambda g, x, w: (g, (g * x).sum(0)), torch.ones(5), ERROR),
        (torch.mul, lambda g, x, w: (g, (g * x).sum()), torch.tensor(1.0), ERROR),
        (torch.mul, lambda g, x, w: (-g * w, (g * x).sum(0)), torch.zeros(5), ERROR),
        (torch.add, lambda g, x, b: (-g, g.sum(0)), torch.zeros(5), ERROR),
    ],
)
def test_a_freshly_made_parameter_hides_nothing(forward, backward, start, expected):
    assert found(plain(forward, backward), normal(4, 5), start) == expected


def test_ties_must_share_their_gradient():
    x = torch.tensor([3.0, 1.0, 3.0])
    assert found(plain(torch.amax, lambda g, x: g * (x == x.max())), x) == WARNING
    assert found(plain(torch.amax, lambda g, x: g * (x == x.max()) / (x == x.max()).sum()), x) == []


@pytest.mark.parametrize(
    ("forward", "backward", "x", "words"),
    [
        (F.relu6, lambda g, x: g * (x > 0), normal(20), "outside its range"),
        (torch.abs, lambda g, x: g, normal(20).abs(), "outside its range it has the wrong sign"),
        (torch.sin, lambda g, x: (g * x.cos()).clamp(-10, 10), normal(20), "large incoming gradient"),
    ],
)
def test_what_is_wrong_only_elsewhere_is_a_note(forward, backward, x, words):
    fn = plain(forward, backward)
    assert found(fn, x) == NOTE and words in str(gw.check(fn, x))


@pytest.mark.parametrize("bend", [torch.abs, torch.square, lambda g: -g.abs()])
def test_a_scalar_output_gets_gradients_of_both_signs(bend):
    fn = plain(lambda x: x.sin().sum(), lambda g, x: bend(g) * x.cos())
    assert "not proportional to the incoming gradient" in gw.check(fn, normal(6)).findings[0].message


def learned_step():
    def backward(g, x, step):
        inside = (x / step).abs() < 7
        return g * inside, (g * ((x / step).round().clamp(-7, 7) - inside * x / step)).sum()

    return plain(lambda x, step: (x / step).round().clamp(-7, 7) * step, backward)


def test_a_quantisers_scale_is_a_surrogate():
    surrogate = [("GW219", "note")]
    assert found(learned_step(), normal(4, 5), torch.tensor(0.2)) == 2 * surrogate
    for forward in (
        lambda x: x.sign() * x.abs().mean(1, keepdim=True),
        lambda x: (x * 127 / x.abs().max()).round() * x.abs().max() / 127,
        lambda x: ((x - x.min()) / (step := (x.max() - x.min()) / 15)).round() * step + x.min(),
    ):
        assert found(plain(forward, lambda g, x: g), normal(4, 5)) == surrogate


def test_a_clipping_level_that_nothing_reaches():
    def forward(x, top):
        return (torch.minimum(x.relu(), top) * 15 / top).round() * top / 15

    fn = plain(forward, lambda g, x, top: (g * (x > 0) * (x < top), (g * (x >= top)).sum()))
    assert found(fn, normal(4, 5), torch.tensor(6.0)) == 2 * [("GW219", "note")]


def test_saturation_is_no_quantiser():
    fn = plain(torch.tanh, lambda g, x: g * (1 - x.tanh()))
    assert found(fn, torch.tensor([-150.0, 80, 0.5, -40, 120, 60, -90, 200])) == ERROR


def test_equal_probabilities_keep_their_sum():
    fn = plain(lambda p: p.square().sum() / p.sum(), lambda g, p: g * (2 * p - p.square().sum()))
    assert found(fn, torch.full((4,), 0.25)) == []


def test_a_scale_that_moves_no_stairs_is_checked():
    outside = plain(lambda x, gain: x.round() * gain, lambda g, x, gain: (g * gain, (g * x).sum()))
    assert found(outside, normal(4, 5), torch.tensor(0.2))[0] == ERROR[0]
    smooth = plain(lambda x: torch.arange(1, 7) * x.square().mean(), lambda g, x: g)
    assert found(smooth, normal(6)) == ERROR


@pytest.mark.parametrize(
    ("tolerance", "slip", "expected"),
    [(1e-3, 1, [("GW220", "note")]), (1e-3, 1.2, ERROR), (1e-10, 1, []), (1e-10, 1.001, ERROR)],
)
def test_a_solver_is_held_to_its_own_tolerance(tolerance, slip, expected):
    def solve(x):
        old, z = torch.ones_like(x), torch.zeros_like(x)
        while (z - old).abs().max() > tolerance:
            old, z = z, (z / 2 + x).tanh()
        return z

    def backward(g, x):
        slope = 1 - solve(x) ** 2
        return slip * g * slope / (1 - slope / 2)

    assert found(plain(solve, backward), normal(4, 5)) == expected


def test_a_buffer_that_is_returned_twice():
    buffers = {}

    def doubled(ctx, tensor):
        return buffers.setdefault(tensor.dtype, torch.empty_like(tensor)).copy_(2 * tensor).detach()

    def fresh(ctx, tensor):
        return doubled(ctx, tensor).clone()

    for forward, backward, culprit in ((doubled, lambda ctx, g: 2 * g, "forward"), (fresh, doubled, "backward")):
        findings = gw.check(function(forward, backward), rand(3)).findings
        assert [f.code for f in findings if f"{culprit} returns a buffer" in f.message] == ["GW208"]
    assert found(function(fresh, fresh), rand(3)) == []


def test_a_tensor_inside_a_list():
    fn = function(lambda ctx, x, others: x + others[0], lambda ctx, g: (g, None))
    weight = torch.ones(3, requires_grad=True)
    assert found(fn, normal(3), [weight]) == WARNING and weight.grad is None
    assert found(fn, normal(3), [torch.ones(3), weight]) == []


@pytest.mark.parametrize(
    ("write", "slope"),
    [
        (lambda x: x.clamp_(-9, 9), lambda x: x.abs() < 9),
        (torch.Tensor.neg_, lambda x: -1),
        (lambda x: x.copy_(x.flip(0)), lambda x: 1),
    ],
)
def test_quiet_writes_through_data(write, slope):
    fn = plain(lambda x: write(x.data).clone(), lambda g, x: g * slope(x))
    assert ("GW204", "error") in found(fn, torch.tensor([1.5, -2.5, 3.5, -0.5], dtype=torch.float64))


def test_every_output_marked_non_differentiable():
    def forward(ctx, x):
        ctx.mark_non_differentiable(y := 2 * x)
        return y

    def backward(ctx, grad):
        return 2 * grad

    assert found(function(forward, backward), rand(3)) == [("GW212", "error")]


def test_a_sparse_gradient_is_no_fault():
    def backward(ctx, grad):
        return torch.sparse_coo_tensor(torch.tensor([[0, 1]]), grad, (4, 5))

    assert found(function(lambda ctx, x: x.view(4, 5)[:2].clone(), backward), normal(4, 5)) == []


def test_empty_tensors_are_a_note():
    assert found(plain(torch.sin, lambda g, x: g * x.cos()), normal(0, 3)) == [("GW220", "note")]


def test_a_detached_output_on_ctx_is_not_called_safe():
    def forward(ctx, x):
        y = x.exp()
        ctx.y = y.detach()
        return y

    report = gw.check(function(forward, lambda ctx, g: g * ctx.y), rand(3))
    assert report.ok and "a change to the output in place goes unnoticed" in str(report)


def test_pytorchs_own_errors_point_at_the_function():
    def saves_a_number(ctx, x):
        ctx.save_for_backward(x, 2)
        return 2 * x

    def keeps_dirty(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x.clone()

    for forward, line in ((saves_a_number, "ctx.save_for_backward(x, 2)"), (keeps_dirty, "def keeps_dirty(ctx, x):")):
        assert [(f.code, f.cause.text) for f in gw.check(function(forward), rand(3)).findings] == [("GW215", line)]


def test_a_word_that_names_no_input_declares_nothing():
    with pytest.raises(gw.GradwrightError, match="`surrogate` names no,"):
        gw.check(function(lambda ctx, x: 2 * x), rand(3), surrogate="no")
