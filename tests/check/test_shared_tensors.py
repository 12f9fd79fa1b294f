"""One tensor that a Function reaches in two ways is checked as one, and is afterwards as it was."""

import functools
import json
import types

import pytest
import torch
from support import function, rand
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import gradwright as gw


def recompute(factor=1.0):
    """Runs `layer` again in backward. `factor` plants a fault in the last parameter's gradient."""

    def forward(ctx, layer, x, *parameters):
        ctx.layer = layer
        ctx.save_for_backward(x, *parameters)
        return layer(x)

    def backward(ctx, grad):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            *grads, last = torch.autograd.grad(ctx.layer(x), (x, *parameters), grad)
        return None, *grads, factor * last

    return function(forward, backward, "Recompute")


def problems(report):
    return [(finding.code, finding.severity) for finding in report.findings if finding.severity != "note"]


def checked(report):
    return json.loads(report.to_json())["checked"]


class Holder:
    __slots__ = ("weights",)

    def __init__(self, weight):
        self.weights = ({"w": weight},)

    def run(self, x):
        return (x @ self.weights[0]["w"]).tanh()


def in_a_module(w):
    layer = nn.Linear(3, 3, bias=False)
    layer.weight = w
    return layer


def in_a_global(w):
    return types.FunctionType((lambda x: (x @ WEIGHT).tanh()).__code__, {"WEIGHT": w})  # noqa: F821


def in_another_module(w):
    settings = types.ModuleType("settings")
    settings.weight = w
    return lambda x: (x @ settings.weight).tanh()


WAYS = {
    "module": in_a_module,
    "script module": lambda w: torch.jit.script(in_a_module(w)),
    "closure": lambda w: lambda x: (x @ w).tanh(),
    "bound method": lambda w: Holder(w).run,
    "partial": lambda w: functools.partial(torch.matmul, other=w),
    "global": in_a_global,
    "attribute of a Python module": in_another_module,
    "view": lambda w: functools.partial(torch.matmul, other=w.t()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_that_is_also_reached(way):
    w = nn.Parameter(torch.randn(3, 3))
    args = WAYS[way](w), rand(2, 3), w
    report = gw.check(recompute(), args)
    assert checked(report) == "gradient for x, parameters[0] right to 1e-4 on float64 inputs", report
    report = gw.check(recompute(1.002), args)
    assert problems(report) == [("GW216", "error")] and "parameters[0] is 1.002 times" in str(report)


def test_a_tensor_with_a_history_keeps_it():
    source = rand(3, 3)
    w = 2 * source
    assert gw.check(recompute(), (lambda x: x @ w, rand(2, 3), w)).ok
    assert not gw.check(recompute(-1), (lambda x: x @ w, rand(2, 3), w)).ok
    w.sum().backward()
    assert torch.equal(source.grad, torch.full((3, 3), 2.0))


@pytest.mark.parametrize("factor", [1, -1])
def test_a_parameter_that_is_also_in_a_list(factor):
    def forward(ctx, x, options, w):
        ctx.save_for_backward(x, w)
        return x * options["weights"][0]

    fn = function(forward, lambda ctx, g: (g * ctx.saved_tensors[1], None, factor * g * ctx.saved_tensors[0]))
    w = rand(4)
    assert problems(gw.check(fn, (rand(4), {"weights": [w]}, w))) == ([] if factor == 1 else [("GW216", "error")])


@pytest.mark.parametrize("factor", [1, -1])
def test_a_flat_buffer_behind_the_parameters(factor):
    layer, flat = nn.Linear(2, 2), torch.randn(6)
    layer.weight.data, layer.bias.data = flat[:4].view(2, 2), flat[4:]

    def forward(ctx, x, flat):
        ctx.save_for_backward(x, flat)
        return layer(x)

    def backward(ctx, g):
        return g @ layer.weight, torch.cat([(g.T @ ctx.saved_tensors[0]).flatten(), factor * g.sum(0)])

    report = gw.check(function(forward, backward), (rand(3, 2), flat.requires_grad_()))
    assert problems(report) == ([] if factor == 1 else [("GW216", "error")])


def test_a_detached_alias_is_a_constant():
    x = rand(2, 3)
    target = x.detach()
    assert gw.check(recompute(), (lambda y: y * target, x)).ok
    assert gw.check(product(), (x, target)).ok


def product(backward=lambda g, a, b: (g * b, g * a)):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    return function(forward, lambda ctx, g: backward(g, *ctx.saved_tensors))


@pytest.mark.parametrize(
    ("backward", "right"),
    [
        (lambda g, a, b: (g * b, g * a), True),
        (lambda g, a, b: (2 * g * a, None), True),
        (lambda g, a, b: (g * a, None), False),
        (lambda g, a, b: (2 * g * a, 2 * g * a) if a is b else (g * b, g * a), False),
        (lambda g, a, b: (g * a, g * b), False),
    ],
)
def test_one_tensor_passed_twice(backward, right):
    x = rand(5)
    assert set(problems(gw.check(product(backward), (x, x)))) == (set() if right else {("GW216", "error")})


@pytest.mark.parametrize("factor", [1, 2])
def test_views_that_must_share_their_memory(factor):
    def forward(ctx, earlier, later):
        return earlier.as_strided(later.shape, earlier.stride(), earlier.storage_offset() + 1) - earlier

    x = rand(6)
    report = gw.check(function(forward, lambda ctx, g: (-g, factor * g)), (x[:-1], x[1:]))
    assert problems(report) == ([] if factor == 1 else [("GW216", "error")])
    assert "gradient for the base of earlier" in checked(report)


def test_views_that_are_used_apart_are_named_apart():
    report = gw.check(product(lambda g, a, b: (g * b, -g * a)), rand(2, 4).unbind())
    assert "gradient for b has the wrong sign" in str(report)


def test_pytorchs_own_checkpoint_sums_both_ways():
    layer = nn.Linear(3, 3)
    report = gw.check(CheckpointFunction, (lambda x, w: layer(x).tanh() @ w, True, rand(2, 3), layer.weight))
    assert report.ok and "right to 1e-4 on float64" in checked(report), report
    assert layer.weight.grad is None and layer.bias.grad is None


def scaled_by(w, jvp_factor=1, detach=False):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(x, weight):
            return x * w.square()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0]
            return grad * w.square(), 2 * grad * x * (w.detach() if detach else w)

        @staticmethod
        def jvp(ctx, dx, dw):
            x, weight = ctx.saved_tensors
            return dx * weight.square() + jvp_factor * 2 * x * weight * dw

    return Scale


def test_forward_mode_and_second_derivatives():
    x, w = rand(4), rand(4)
    assert gw.check(scaled_by(w), (x, w), order=3).ok
    assert problems(gw.check(scaled_by(w, jvp_factor=2), (x, w))) == [("GW217", "error")]
    assert problems(gw.check(scaled_by(w, detach=True), (x, w), order=2)) == [("GW218", "error")]


class Guarded:
    """A model with all that a check could disturb: gradients, hooks, statistics, and a graph that awaits backward."""

    def __init__(self):
        self.net, self.calls = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)), []
        self.parameters = list(self.net.parameters())
        self.parameters[1].requires_grad_(False)
        self.parameters[0].grad = torch.ones(3, 3)
        self.passed = [self.parameters[0], self.parameters[4]]
        for parameter in (*self.passed, self.parameters[5]):
            parameter.register_hook(lambda grad: self.calls.append("before"))
            parameter.register_post_accumulate_grad_hook(lambda tensor: self.calls.append("after"))
        self.loss = self.net(torch.randn(4, 3)).square().sum()
        self.before = self.state()

    def state(self):
        tensors = [*self.net.parameters(), *self.net.buffers()]
        grads = [None if t.grad is None else (id(t.grad), t.grad.tolist()) for t in tensors]
        return grads, [
            (id(t), type(t), t.data_ptr(), t.tolist(), t.dtype, t._version, t.requires_grad) for t in tensors
        ]

    def assert_untouched(self):
        assert self.state() == self.before and not self.calls
        self.parameters[2].register_hook(lambda grad: self.calls.append("new"))
        self.loss.backward()
        assert sorted(self.calls) == [*["after"] * 3, *["before"] * 3, "new"]


@pytest.mark.parametrize("interrupt_at", [None, 1, 2, 9])
def test_the_model_is_left_as_it_was(interrupt_at):
    model, count = Guarded(), iter(range(1, 10**6))

    def layer(x):
        model.net[1].weight.register_hook(lambda grad: None)
        if next(count) == interrupt_at:
            raise KeyboardInterrupt
        return model.net(x)

    if interrupt_at is None:
        report = gw.check(recompute(), (layer, rand(4, 3), *model.passed))
        assert report.ok and "<html" in report.to_html()
    else:
        with pytest.raises(KeyboardInterrupt):
            gw.check(recompute(), (layer, rand(4, 3), *model.passed))
    assert not model.parameters[2]._backward_hooks
    model.assert_untouched()


@pytest.mark.slow
def test_the_table_leaves_the_model_as_it_was():
    model = Guarded()
    assert len(gw.check(recompute(), (model.net, rand(4, 3), *model.passed)).compatibility()) == 8
    model.assert_untouched()
    w = rand(4)
    works = {note.message for note in gw.check(scaled_by(w), (rand(4), w)).compatibility()}
    assert {"double backward: yes", "forward mode: yes", "autocast: yes"} <= works


def test_the_parameters_of_batch_norm():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())
    assert gw.check(recompute(), (net, rand(6, 3), *net.parameters())).ok


def test_a_lazy_module_is_refused_and_still_works():
    layer = nn.LazyLinear(3)
    with pytest.raises(gw.GradwrightError, match="lazy module"):
        gw.check(recompute(), (layer, rand(2, 4)))
    assert layer(rand(2, 4)).shape == (2, 3)


def test_inside_autocast():
    layer = nn.Linear(3, 3)
    with torch.autocast("cpu"):
        layer(rand(2, 3))
        assert gw.check(recompute(), (layer, rand(2, 3), *layer.parameters())).ok


def test_a_tensor_that_cannot_be_lent_is_not_said_to_be_right():
    w = 2 * rand(3, 3)
    w.retain_grad()
    fn = function(lambda ctx, x, weight: x + w, lambda ctx, g: (g, None))
    report = gw.check(fn, (rand(3, 3), w))
    assert problems(report) == [("GW220", "warning")] and "weight" not in checked(report)
