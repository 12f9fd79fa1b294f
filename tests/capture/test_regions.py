"""`gw.op`: unseen in PyTorch, and a region in a trace."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
from support import Spike, assert_equal, assert_matches, function, rand

import gradwright as gw
from gradwright._capture.model import capture_model
from gradwright._capture.traces import Example
from gradwright._ir.graph import Aten, Call, Prim, guards, uses, walk
from gradwright._ir.interpret import Evaluator


@gw.op(name="Blend", domain="acme")
def blend(x, y, weight: float = 0.25, steps: int = 1, mode: str = "linear"):
    """Mixes."""
    return (x * weight + y * (1 - weight)) / x.size(0) * steps


@gw.op()
class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return Spike.apply(self.linear(x)) * blend(x, x)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls, self.step = torch.nn.Parameter(torch.ones(4)), 0, self.count

    def count(self):
        self.calls += 1

    def forward(self, x):
        self.step()
        return x * self.scale * self.calls


def halve(x, factor: float = 0.5):
    return x * factor


def trace_of(model, *args):
    captured = capture_model(model, [Example(args, {})])
    assert not captured.findings
    return captured.traces[0]


def regions(block):
    return [region for region, _ in itertools.groupby(node.region for node in walk(block)) if region]


def test_a_call_has_its_signature_and_shares_no_size_with_the_rest():
    def model(x, y):
        return blend(y=y * x.size(0), x=x, steps=y.size(1)) + x.size(0)

    x, y = rand(3, 4), rand(3, 4)
    block = trace_of(model, x, y).block
    (region,) = regions(block)
    inside = [node for node in block.nodes if node.region]
    assert (region.name, region.domain, region.inputs[0]) == ("Blend", "acme", block.params[0])
    steps, weight = region.attributes["steps"], region.parameters["weight"]
    assert region.attributes == {"weight": 0.25, "steps": steps, "mode": "linear"}
    defined = {value for node in inside for value in node.results}
    assert {value for node in inside for value in uses(node)} - defined == {*region.inputs, steps, weight}
    assert {value for node in block.nodes if not node.region for value in uses(node)} & defined == {*region.outputs}
    next(node for node in block.nodes if node.results == [weight]).args = (0.75,)
    assert_equal(Evaluator().block(block, [x, y]), blend(x, y * 3, 0.75, 4) + 3)


def test_the_outermost_wins_and_a_function_is_a_tagged_call():
    block = trace_of(torch.nn.Sequential(gate := Gate(), gate), rand(3, 4)).block
    assert [(region.name, region.domain) for region in regions(block)] == [("Gate", "gradwright")] * 2
    assert [node.region for node in block.nodes if isinstance(node, Call)] == regions(block)


def test_inside_a_function_it_does_nothing():
    fn = function(lambda ctx, x: gw.op(halve)(blend(x, x)))
    (call,) = trace_of(lambda x: fn.apply(x), rand(3)).block.nodes
    assert not regions(call.programs[0].forward)


def test_unused_parts_of_the_signature_survive_pruning_even_in_a_branch():
    @gw.op
    def pair(x, unused, scale=2.0):
        return x + 1, x.cos()

    def model(x):
        other = x.exp()
        pair(x, x.tan())
        return pair(x, other)[0] if x.sum() > 0 else x

    block = trace_of(model, rand(3)).block
    (region,) = regions(block)
    assert {*region.values} <= {*block.params, *(value for node in walk(block) for value in node.results)}
    assert len(region.outputs) == 2
    assert "tan" not in [node.name for node in walk(block) if isinstance(node, Aten)]


@pytest.mark.parametrize(
    "body",
    [lambda x, a, b: x * {0.5: 3}[a] * b, lambda x, a, b: (x * b, a * 2), lambda x, a, b: x * b * float(f"{a:.2f}")],
)
def test_a_float_that_must_be_known_stays_a_constant(body):
    block = trace_of(lambda x: gw.op(name="Fixed")(body)(x, 0.5, 2.0), rand(3)).block
    (region,) = regions(block)
    assert (region.attributes, list(region.parameters), guards(block)) == ({"a": 0.5, "b": 2.0}, ["b"], [])
    assert sum(isinstance(node, Prim) for node in block.nodes) == 1


def test_a_module_is_left_as_it_was_and_shares_its_state():
    original = Counting()
    before = dict(vars(Counting)), set(vars(original))
    named = gw.op(name="Count")(original)
    assert (dict(vars(Counting)), set(vars(original))) == before
    assert named.scale is original.scale and list(named.state_dict()) == ["scale"] and isinstance(named, Counting)
    assert not regions(trace_of(original, rand(4)).block)
    for twin in (copy.deepcopy(named), pickle.loads(pickle.dumps(named))):
        assert [region.name for region in regions(trace_of(twin, rand(4)).block)] == ["Count"]
        assert_equal([twin(torch.ones(4)), twin(torch.ones(4))], [torch.ones(4), torch.ones(4) * 2])
    model = torch.nn.Sequential(named, original)
    assert_matches(gw.script(model, rand(4)), model, rand(4))


def test_what_others_can_import_is_not_marked():
    named, norm = gw.op(halve), gw.op(name="Norm")(torch.nn.LayerNorm)(3)
    named, norm = pickle.loads(pickle.dumps((named, norm)))
    other = torch.nn.LayerNorm(3)
    block = trace_of(lambda x: other(norm(halve(named(x)))), rand(3)).block
    assert [region.name for region in regions(block)] == ["halve", "Norm"]


def test_pytorch_sees_no_difference():
    assert pickle.loads(pickle.dumps(blend)) is blend and blend.__doc__ == "Mixes."
    assert inspect.signature(gw.op(halve)) == inspect.signature(halve)
    model = torch.nn.Sequential(pickle.loads(pickle.dumps(Gate())), gw.op(torch.nn.Linear(4, 2)))
    assert type(model[0]) is Gate
    named = gw.op(halve)
    compiled = torch.compile(lambda x: named(blend(model[1](x), x[:, :2])), fullgraph=True, backend="eager")
    assert_matches(compiled, lambda x: halve(blend(model[1](x), x[:, :2])), rand(3, 4))


def test_a_model_is_still_scripted(tmp_path):
    model = torch.nn.Sequential(Gate(), gw.op(torch.nn.Linear(4, 2)))
    shipment = gw.ship(model, rand(3, 4), tmp_path / "model.pt")
    assert (shipment.method, shipment.assumptions) == ("scripted", ())
    assert_matches(gw.load(tmp_path / "model.pt"), model, rand(5, 4))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gw.op(name="two words"), "can't be the name"),
        (lambda: gw.op(lambda x: x), "'<lambda>' can't be the name"),
        (lambda: gw.op(domain=""), "can't be the domain"),
        (lambda: gw.op(domain="ai.onnx.ml"), "operators of its own"),
        (lambda: gw.op("Blend"), "got a str"),
        (lambda: gw.op(Spike), "one named node already"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(gw.GradwrightError, match=words):
        make()
