"""A tensor that is an argument of `apply`, and that the Function also reaches another way."""

import copy

import pytest
import torch
from support import assert_equal, assert_matches, function, observe, rand, run_python

import gradwright as gw


class Recompute(torch.autograd.Function):
    """Checkpointing by hand: backward runs the block again, and differentiates by the arguments."""

    @staticmethod
    def forward(ctx, block, x, *parameters):
        ctx.block = block
        ctx.save_for_backward(x, *parameters)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            y = ctx.block(x)
        wanted = [parameter for parameter in parameters if parameter.requires_grad]
        grad_x, *found = torch.autograd.grad(y, [x, *wanted], grad, allow_unused=True)
        return None, grad_x, *(found.pop(0) if parameter.requires_grad else None for parameter in parameters)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU())


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers(), layers()

    def forward(self, x):
        for block in (self.first, self.second, self.first):
            x = Recompute.apply(block, x, *block.parameters())
        return x


class Closure(Blocks):
    def forward(self, x):
        gain = self.first(x).mean()
        weight = self.second[0].weight
        return Recompute.apply(lambda x: (x @ weight).tanh() * gain, x, weight, gain)


class Twice(Blocks):
    def forward(self, x):
        return Recompute.apply(self.first, x, *self.first.parameters(), self.first[0].bias)


def gradients(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("kind", [Blocks, Closure, Twice])
@pytest.mark.parametrize("convert", [gw.script, lambda *args: gw.export(*args).module()], ids=["pt", "pt2"])
def test_a_converted_model_gives_the_parameters_their_gradients(kind, convert):
    model = kind()
    converted, x = convert(copy.deepcopy(model), rand(3, 4)), rand(5, 4)
    assert_equal(gradients(converted, x), gradients(model, x))


@pytest.mark.parametrize("kind", [Blocks, Closure, Twice])
def test_a_compiled_model_does_too(kind):
    model = kind()
    fast = gw.compile(copy.deepcopy(model), backend="native")
    for frozen in (False, False, True):
        model.first[0].weight.requires_grad_(not frozen), fast.first[0].weight.requires_grad_(not frozen)
        assert_equal(gradients(fast, x := rand(3, 4)), gradients(model, x))


def test_a_file_does_in_a_fresh_process(tmp_path):
    model = Blocks()
    gw.ship(model, rand(3, 4), tmp_path / "model.pt")
    code = """
    import sys, torch, gradwright as gw
    model = gw.load(sys.argv[1])
    model(torch.ones(2, 4)).square().sum().backward()
    print([p.grad.tolist() for p in model.parameters()])
    """
    expected = [grad.tolist() for grad in gradients(model, torch.ones(2, 4))]
    assert_equal(eval(run_python(code, tmp_path / "model.pt")), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("own_first", [True, False])
def test_a_recording_is_not_used_for_another_tensor(own_first):
    block, fast = layers(), gw.compile(Recompute, backend="native")
    own, other = block[0].weight, rand(4, 4)
    for weight in (own, other) if own_first else (other, own):
        x = rand(3, 4)
        got, expected = (
            torch.autograd.grad(apply(block, x, weight).sum(), weight, allow_unused=True)
            for apply in (fast, Recompute.apply)
        )
        assert_equal(got, expected)
        assert (got[0] is None) == (weight is other)


def test_an_argument_that_repeats_is_one_tensor_to_autograd():
    def forward(ctx, a, b):
        ctx.a, ctx.b = a, b
        return a.sin()

    def backward(ctx, grad):
        with torch.enable_grad():
            return torch.autograd.grad(ctx.a.sin(), [ctx.a, ctx.b], grad, allow_unused=True)

    fn = function(forward, backward)
    fast = gw.compile(fn, backend="native")
    for call in (lambda f: lambda x, y: f(x, y), lambda f: lambda x, y: f(x, x), lambda f: lambda x, y: f(x, y)):
        assert_matches(call(fast), call(fn.apply), rand(3), rand(3))


def test_recording_leaves_the_parameters_and_their_hooks_alone():
    model, calls = Blocks(), []
    model.second[0].weight.register_hook(calls.append)
    observe(model, [rand(3, 4)])
    expected = len(calls)
    calls.clear()
    observe(gw.compile(model, backend="native"), [rand(3, 4)])
    assert len(calls) == expected
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


class OnlyTrainable(Blocks):
    def forward(self, x):
        return Recompute.apply(self.first, x, *[p for p in self.first.parameters() if p.requires_grad])


@pytest.mark.parametrize("convert", [gw.script, lambda *args: gw.export(*args).module()], ids=["pt", "pt2"])
def test_a_parameter_is_still_itself_after_a_branch_has_handed_it_on(convert):
    model = OnlyTrainable()
    assert_equal(gradients(convert(copy.deepcopy(model), rand(3, 4)), x := rand(5, 4)), gradients(model, x))
