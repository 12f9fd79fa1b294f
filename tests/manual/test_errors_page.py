"""Each row of docs/errors.md: PyTorch still says it, and the command in the row still solves it."""

import contextlib
import io
import os
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_matches, function, rand, run_python
from torch import nn

import gradwright as gw

ROOT = Path(__file__).parents[2]


def rows(heading):
    """Each message as a pattern, with its last cell."""
    section = (ROOT / "docs" / "errors.md").read_text("utf-8").partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
    return {".*".join(map(re.escape, re.findall("`(.+?)`", row[0]))): row[-1] for row in cells}


def message_of(call, *args):
    with warnings.catch_warnings(), pytest.raises(Exception) as raised:
        warnings.simplefilter("ignore")
        call(*args)
    return str(raised.value)


def assert_rows(heading, results):
    """`results` has, for each row in order, what PyTorch said and the codes that we gave."""
    for (pattern, code), (said, codes) in zip(rows(heading).items(), results, strict=True):
        assert re.search(pattern, said), (pattern, said)
        assert codes is None or code in codes, (pattern, codes)


def second_derivative(model):
    x = rand(3)
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)[0]


def infinite_gradient(model):
    x = torch.tensor([0.5, -0.5], requires_grad=True)
    return torch.autograd.grad(model(x), x, torch.tensor([torch.inf, 1.0]))[0]


def calls_a_function(x):
    return Spike.apply(x)


def calls_a_builtin(x):
    return os.getpid() * x


def test_saving_and_loading(tmp_path):
    plain, x = Net(), rand(2, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        both, inputs = runpy.run_path(ROOT / "examples" / "wont_script.py")["build"]()
    spike, last = lambda x: Spike.apply(x) * x, function(lambda ctx, x: x * (2, 3)[x.dim() - 1])
    gw.save(gw.script(Net(Clip), x), tmp_path / "model.pt")
    gw.save(gw.export(Net(Clip), x), tmp_path / "model.pt2")
    without_libraries = """
        import contextlib, logging, sys, traceback, torch, gradwright as gw
        with contextlib.redirect_stderr(sys.stdout):
            logging.getLogger("torch.export").addHandler(logging.StreamHandler(sys.stdout))
            for load, path in ((torch.jit.load, "model.pt"), (torch.export.load, "model.pt2")):
                try:
                    load(path)
                except Exception:
                    traceback.print_exc()
                print("@@")
        print([list(gw.load(path)(torch.ones(2, 4)).shape) for path in ("model.pt", "model.pt2")])
    """
    *missing, shapes = run_python(without_libraries, cwd=tmp_path).split("@@")
    said = [
        message_of(lambda: torch.jit.save(torch.jit.trace(plain, x), io.BytesIO())),
        message_of(torch.jit.script, calls_a_function if torch.__version__ >= "2.14" else calls_a_builtin),
        message_of(torch.jit.script, both),
        *missing,
        message_of(lambda: torch.ops.spiking.surrogate),
        message_of(second_derivative, gw.script(spike, rand(3), backend="portable")),
        message_of(second_derivative, gw.export(spike, rand(3), backend="portable").module()),
        message_of(infinite_gradient, gw.script(spike, rand(3), backend="portable", order=2)),
        message_of(torch.func.jvp, gw.script(spike, rand(3)), (rand(3),), (rand(3),)),
        message_of(gw.script(lambda x: last.apply(x), rand(3)), x),
    ]
    assert_rows("While saving or loading", [(text, None) for text in said])
    assert shapes.strip() == "[[2, 3], [2, 3]]"
    assert_matches(gw.script(plain, x), plain, x)
    torch.testing.assert_close(gw.script(both, inputs)(*inputs), both(*inputs))
    assert_matches(gw.script(spike, rand(3), backend="portable", order=2), spike, rand(3), order=2)
    torch.testing.assert_close(infinite_gradient(gw.script(spike, rand(3), backend="native")), infinite_gradient(spike))


def carried():
    weight, state = rand(3), torch.ones(3)
    for _ in range(2):
        state = (state * weight).tanh()
        state.sum().backward()


def overwritten():
    y = rand(3).exp()
    y += 1
    y.sum().backward()


def leaf_written():
    weight = rand(3)
    weight -= 1


def view_written():
    left, _ = (rand(4) * 2).chunk(2)
    left += 1


def anomaly():
    with torch.autograd.detect_anomaly():
        (rand(3) * 0).square().sqrt().sum().backward()


def cut():
    (rand(3) * 2).detach().sum().backward()


def unused():
    x, weight = rand(3), rand(3)
    torch.autograd.grad(((x * 2).detach() * weight).sum(), x)


def not_a_leaf():
    torch.optim.SGD([rand(3) * 2], lr=0.1)


def hidden_layers():
    model = nn.Module()
    model.layers = [nn.Linear(2, 2)]
    torch.optim.SGD(model.parameters(), lr=0.1)


def test_training():
    results = []
    for script in (carried, overwritten, leaf_written, view_written, anomaly, cut, unused, not_a_leaf, hidden_layers):
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError, ValueError), gw.watch() as report:
            warnings.simplefilter("ignore")
            script()
        results.append((message_of(script), [finding.code for finding in report.findings[:1]]))
    assert_rows("While training", results)


class Legacy(torch.autograd.Function):
    def forward(self, x):
        return x * 2

    def backward(self, grad):
        return grad * 2


class Misspelt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backwards(ctx, grad):
        return grad * 2


def test_functions():
    def double(ctx, x):
        return x * 2

    def backward(fn):
        fn.apply(rand(3)).sum().backward()

    once = torch.autograd.function.once_differentiable(lambda ctx, grad: grad * 2)
    cases = [
        (function(double, lambda ctx, grad: (grad, grad)), backward),
        (function(double, lambda ctx, grad: grad[:2]), backward),
        (Legacy, lambda fn: fn()(rand(3))),
        (function(lambda ctx, x: (ctx.save_for_backward(2), x * 2)[1]), backward),
        (Misspelt, backward),
        (function(double), lambda fn: torch.autograd.gradcheck(fn.apply, rand(3, dtype=torch.float64))),
        (function(double, once), lambda fn: twice(fn.apply)),
        (function(double, lambda ctx, grad: grad * 2), lambda fn: torch.func.vmap(fn.apply)(torch.ones(2, 3))),
    ]

    def twice(apply):
        x = rand(3)
        torch.autograd.grad(apply(x).square().sum(), x, create_graph=True)[0].sum().backward()

    reports = [gw.check(fn, rand(3), order=1 + (fn.backward is once)) for fn, _ in cases]
    assert any("setup_context" in note.help for note in reports[-1].compatibility())
    codes = [[finding.code for finding in report.findings] for report in reports]
    assert_rows("In your own Function", zip([message_of(run, fn) for fn, run in cases], codes, strict=True))


def test_what_only_older_versions_say():
    assert "No such operator" not in message_of(lambda: torch.ops.spiking.surrogate)

    def forward(ctx, x):
        ctx.save_for_backward(torch.full((3,), 2.0, requires_grad=True))
        return x * 2

    fn, x = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0]), rand(3)
    with torch.autograd.graph.save_on_cpu():
        fn.apply(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert "Kept for backward" in str(gw.check(fn, x))
