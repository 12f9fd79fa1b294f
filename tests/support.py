"""Eager PyTorch as the oracle, for Functions and for models."""

import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_leaves, tree_map

from gradwright._backends.choice import lower
from gradwright._backends.native.libraries import loading
from gradwright._capture.function import capture_function
from gradwright._capture.function_recording import Request
from gradwright._capture.signature import argument_template, fill
from gradwright._formats.torchscript import convert
from gradwright._ir import interpret

ENGINES = ("interpreter", "portable", "native")


def rand(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, dtype=dtype) * scale).requires_grad_()


def function(forward, backward=lambda ctx, grad: grad, name="Custom"):
    """A Function from two plain functions."""
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )


def capture(fn, *args):
    values = []
    return capture_function(Request(fn, argument_template(args, lambda leaf: None, values), values))


def recorded(fn, engine, *example, order=1):
    """`fn.apply` from one recording. Unlike an Op, it neither records again nor falls back on `fn`."""
    captured = capture(fn, *example)
    if engine == "portable":
        script, _ = convert.function(lower(captured.programs, engine, order))
    elif engine == "native":
        operators = {p: loading.load(library) for p, library in lower(captured.programs, engine, order).parts}

    def apply(*args):
        values = []
        argument_template(args, lambda leaf: None, values)
        values += captured.lifted
        if engine == "portable":
            results = script(*values)
        else:
            program = interpret.choose(captured.programs, values)
            results = operators[program](*values) if engine == "native" else interpret.apply(program, values)
        return fill(captured.output_template, results if isinstance(results, tuple) else (results,))

    return apply


def _pull_back(outputs, sources, create_graph):
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    terms = [(output * seed).sum() for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad]
    if not terms or not sources:
        return [None] * len(sources)
    return list(torch.autograd.grad(terms, sources, allow_unused=True, create_graph=create_graph, retain_graph=True))


def _copy(tensor):
    """Keeps the strides, even with gaps or overlaps."""
    storage = tensor.detach().untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def observe(call, args, order=1, kwargs=None):
    torch.manual_seed(0)
    args, kwargs = tree_map(lambda a: _copy(a) if torch.is_tensor(a) else a, (args, kwargs or {}))
    sources = [a for a in tree_leaves((args, kwargs)) if torch.is_tensor(a) and a.requires_grad]
    if isinstance(call, torch.nn.Module):
        sources += [p for p in call.parameters() if p.requires_grad]
    outputs = call(*args, **kwargs)
    seen = {"outputs": outputs, "arguments": args}
    current = [o for o in tree_leaves(outputs) if torch.is_tensor(o)]
    for level in range(1, order + 1):
        grads = _pull_back(current, sources, create_graph=level < order)
        current = seen[level] = [torch.zeros_like(s) if g is None else g for s, g in zip(sources, grads, strict=True)]
    return seen


def assert_equal(actual, expected, **tolerance):
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        if torch.is_tensor(b) or isinstance(b, float):
            torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
        else:
            assert a == b, (a, b)


def assert_matches(call, eager, *args, order=1, kwargs=None, **tolerance):
    """Outputs, arguments afterwards and derivatives. Three calls, since TorchScript optimises after two."""
    for _ in range(3):
        assert_equal(observe(call, args, order, kwargs), observe(eager, args, order, kwargs), **tolerance)


def line_of(finding):
    return finding.cause.text


def run_python(code, *args, cwd=None, env=None, without_gradwright=False):
    """The output of `code` in a fresh process."""
    prelude = "import sys; sys.modules['gradwright'] = None\n" if without_gradwright else ""
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (1 - x.abs()).clamp(min=0)


class Clip(torch.autograd.Function):
    """Not linear in its gradient, so never portable."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.25, 0.25)


class Net(torch.nn.Module):
    def __init__(self, act=Spike):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)
        self.act = act.apply

    def forward(self, x):
        return self.second(self.act(self.first(x)))
