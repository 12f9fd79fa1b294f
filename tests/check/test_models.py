"""`gw.check` of a model or an operator, on other shapes, and with declared surrogates and ignored findings."""

import copy
import json
import re

import pytest
import torch
from support import function, rand
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwright as gw


class Scale(torch.autograd.Function):
    """Wrong only where `twice` is set, as a mistake in one branch is."""

    @staticmethod
    def forward(ctx, x, gain, twice):
        ctx.save_for_backward(x, gain)
        return x * gain * (2 if twice else 1)

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        grad_x = grad * gain
        return grad_x, (grad * x).sum(0), None


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Net(nn.Module):
    def __init__(self, twice):
        super().__init__()
        self.first, self.norm, self.gain = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Parameter(torch.rand(3) + 1)
        self.twice, self.calls = twice, 0

    def forward(self, x):
        self.calls += 1
        x = Doubles.apply(nn.functional.dropout(self.norm(self.first(x))))
        for _ in range(5):
            x = Scale.apply(x, self.gain, False)
        return Scale.apply(x, self.gain, self.twice)


def calls(report):
    return [(call["function"], call["arguments"]) for call in json.loads(report.to_json())["calls"]]


def test_each_distinct_call_is_checked_once():
    report = gw.check(Net(twice=True), torch.randn(5, 4))
    assert calls(report) == [
        ("Doubles", "x=float32[5, 3]"),
        ("Scale", "x=float32[5, 3], gain=float32[3], twice=False"),
        ("Scale", "x=float32[5, 3], gain=float32[3], twice=True"),
    ]
    first = report.findings[0]
    assert (first.cause.text, "0.5 times" in first.message) == ("grad_x = grad * gain", True)
    assert first.related[-1].text == "return Scale.apply(x, self.gain, self.twice)"
    assert "checked Doubles, Scale" in report.to_html()


def test_a_healthy_model_passes_and_is_left_as_found():
    model, x = Net(twice=False), torch.randn(5, 4)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert gw.check(model, x).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0 and model.gain.grad is None and torch.equal(random, torch.get_rng_state())


def test_calls_outside_a_graph_count_only_where_there_is_a_backward():
    class Encode(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())

    def model(x):
        with torch.no_grad():
            codes = Encode.apply(x)
        return checkpoint(lambda y: Scale.apply(y, codes[0] + 3, True), x, use_reentrant=True)

    report = gw.check(model, rand(2, 3))
    assert [name for name, _ in calls(report)] == ["Scale"] and not report.ok


def test_a_class_that_is_made_in_each_call_is_one_function():
    def model(x):
        for _ in range(9):
            x = function(lambda ctx, x: x.clone(), name="Made").apply(x)
        return x

    assert len(calls(gw.check(model, rand(3)))) == 1


def test_a_function_that_runs_a_module_is_checked_with_that_modules_parameters():
    def forward(ctx, layer, x, *weights):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.layer(x), (x, *ctx.layer.parameters()), grad)

    layer, fn = nn.Linear(3, 3), function(forward, backward)
    report = gw.check(lambda x: fn.apply(layer, x.sin(), *layer.parameters()), rand(2, 3))
    assert report.ok and "gradient for x, weights[0], weights[1] right" in str(report), report


def test_a_model_without_functions_says_so():
    report = gw.check(nn.Linear(3, 1), rand(3))
    assert report.ok and "nothing was checked" in report.findings[0].message


@torch.library.custom_op("gradwright_checked::power", mutates_args=())
def power(x: torch.Tensor, exponent: int = 3, *, slip: float = 1.0) -> torch.Tensor:
    return x**exponent


def keep(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.exponent, ctx.slip = inputs[1], keyword_only_inputs["slip"]


def power_backward(ctx, grad):
    return grad * ctx.slip * ctx.exponent * ctx.saved_tensors[0] ** (ctx.exponent - 1), None


power.register_autograd(power_backward, setup_context=keep)


@pytest.mark.parametrize(
    "given", [power, torch.ops.gradwright_checked.power, torch.ops.gradwright_checked.power.default]
)
def test_an_operator(given):
    assert "gradient for x right" in str(gw.check(given, torch.randn(4)))


def test_an_operator_inside_a_model():
    finding = gw.check(lambda x: power(x.sin(), 2, slip=2.0), rand(4)).findings[0]
    assert "gradwright_checked::power's gradient for x is 2 times" in finding.message
    assert finding.cause.text.startswith("return grad * ctx.slip")


def test_an_operator_of_lists_and_one_with_no_backward():
    @torch.library.custom_op("gradwright_checked::weighed", mutates_args=())
    def weighed(parts: list[torch.Tensor]) -> list[torch.Tensor]:
        return [2 * parts[0], 3 * parts[1]]

    report = gw.check(weighed, ([rand(3), rand(3)],))
    assert not report.ok and "no registered backward" in report.findings[0].message
    weighed.register_autograd(lambda ctx, grads: [2 * grads[0], 2 * grads[1]])
    (finding,) = gw.check(weighed, ([rand(3), rand(3)],)).findings
    assert "gradient for parts[1] through output 1 is 0.66667 times" in finding.message


def centred(squeeze):
    def backward(ctx, grad):
        return grad - (grad.sum(-1) / squeeze(ctx.count)).unsqueeze(-1)

    def forward(ctx, x):
        ctx.count = torch.full((*x.shape[:-1], 1), x.shape[-1])
        return x - x.mean(-1, keepdim=True)

    return function(forward, backward)


def test_a_size_of_one_is_tried():
    finding = gw.check(centred(torch.squeeze), rand(4, 3, 5)).findings[0]
    assert (finding.code, finding.severity) == ("GW210", "warning") and "x has shape [4, 1, 5]" in finding.message
    assert gw.check(centred(lambda count: count.squeeze(-1)), rand(4, 3, 5)).ok


def test_a_shape_that_the_function_may_never_meet_gets_a_note():
    mean = function(
        lambda ctx, x: x.mean(-1, keepdim=True).expand_as(x), lambda ctx, g: g.sum(-1, True).expand_as(g) / 5
    )
    report = gw.check(mean, rand(3, 5))
    assert report.ok and "wrong when x has shape [3, 1]" in report.findings[0].message


def test_other_shapes_are_not_given_to_code_that_takes_pointers(capsys):
    def forward(ctx, x):
        print(list(x.shape) if x.data_ptr() else None)
        return 2 * x

    gw.check(function(forward, lambda ctx, g: 2 * g), rand(2, 3))
    assert set(capsys.readouterr().out.splitlines()) == {"[2, 3]"}


@pytest.mark.parametrize(("slope", "area"), [(1.0, 1.0), (2.5, 2.5)])
def test_the_area_of_a_surrogate_stands_beside_the_step(slope, area):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 3 * (x > 0).to(x)

    spike = function(forward, lambda ctx, g: g * slope * (1 - ctx.saved_tensors[0].abs()).clamp(min=0))
    found = re.search(r"area (\S+) where the step has height 3$", gw.check(spike, rand(50)).findings[0].message)
    assert float(found[1]) == pytest.approx(area, rel=0.01)


@pytest.mark.parametrize(("names", "wrong"), [("x", ["gain"]), (("Scale.gain",), ["x"]), (["Scale"], []), (True, [])])
def test_a_surrogate_is_declared_by_name(names, wrong):
    for report in (
        gw.check(Scale, (rand(2, 3), rand(3), True), surrogate=names),
        gw.check(Net(twice=True), torch.randn(5, 4), surrogate=names),
    ):
        assert [f.message.split()[3] for f in report.findings if f.severity == "error"] == wrong


def test_a_pattern_that_fits_only_the_example_is_not_named():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    cube = function(forward, lambda ctx, g: 2 * g * ctx.saved_tensors[0])
    assert "times the true one" not in gw.check(cube, torch.ones(6)).findings[0].message


def test_reshaping_a_view_in_place_is_no_write():
    def check(backward):
        return [f.code for f in gw.check(function(lambda ctx, x: 2 * x, backward), rand(3)).findings]

    def of_a_view(ctx, grad):
        row = grad[None]
        row.unsqueeze_(0)
        return 2 * row[0, 0]

    def of_the_gradient(ctx, grad):
        grad.unsqueeze_(0)
        return 2 * grad[0]

    assert (check(of_a_view), check(of_the_gradient)[:1]) == ([], ["GW205"])


def test_ignoring_by_code_and_by_comment():
    def backward(ctx, grad):
        return (
            -grad  # gradwright: ignore[GW205, GW216]
        )

    def another_code(ctx, grad):
        return -grad  # gradwright: ignore[GW205]

    def in_a_string(ctx, grad):
        return -grad * len("# gradwright: ignore[GW216] ")

    def doubled(backward, **options):
        return gw.check(function(lambda ctx, x: 2 * x, backward), rand(3), **options)

    for report in (doubled(backward), doubled(another_code, ignore="gw216")):
        (finding,) = json.loads(report.to_json())["findings"]
        assert report.ok and (finding["code"], finding["severity"]) == ("GW216", "note")
    assert not doubled(another_code).ok and not doubled(in_a_string).ok


@pytest.mark.parametrize(
    ("name", "factor", "ok"),
    [("ClampSteFn", 1, True), ("straight_through", 1, True), ("ClampSTE", 2, False), ("Step", 1, False)],
)
def test_a_name_can_declare_a_straight_through_gradient(name, factor, ok):
    clamp = function(lambda ctx, x: x.clamp(-1, 1), lambda ctx, grad: factor * grad, name)
    assert gw.check(clamp, rand(20, scale=2)).ok is ok


@pytest.mark.parametrize(("shape", "severity"), [((), "note"), ((3,), "warning")])
def test_a_constant_number_on_ctx_is_only_a_note(shape, severity):
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x * slope

    report = gw.check(function(forward, lambda ctx, grad: (grad * ctx.slope, None)), (rand(3), torch.rand(shape)))
    assert [(finding.code, finding.severity) for finding in report.findings] == [("GW202", severity)]


def test_an_input_that_requires_no_gradient_is_not_asked_for_one():
    def forward(ctx, x, target):
        ctx.save_for_backward(x - target)
        return (x - target).square().sum()

    layer, loss = nn.Linear(3, 3), function(forward, lambda ctx, grad: (2 * grad * ctx.saved_tensors[0], None))
    for model in (lambda x, y: loss.apply(layer(x), y), lambda x, y: loss.apply(x, y)):
        assert gw.check(model, (torch.randn(2, 3), torch.randn(2, 3))).ok


NORM = nn.BatchNorm1d(3)


def normalised(x):
    return NORM(x)


def test_a_module_that_a_helper_finds_in_a_global_is_left_as_it_was():
    gw.check(lambda x: Scale.apply(normalised(x), torch.tensor(2.0), False), (rand(4, 3),))
    assert NORM.num_batches_tracked == 0 and not NORM.running_mean.any()


def test_the_model_gets_a_leaf_as_a_leaf_and_one_tensor_as_one():
    def model(a, b):
        assert a is b and a.is_leaf
        return Scale.apply(a, torch.tensor(2.0), False)

    assert "checked Scale" in str(gw.check(model, (x := rand(3), x)))
