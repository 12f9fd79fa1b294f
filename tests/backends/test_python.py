"""The `python` back end."""

import copy
import gc
import importlib
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import numpy_functions
import pytest
import torch
from numpy_functions import Mixed, Noise, Options, Positives, Power, Reverse, Spectrum, TanhInPlace, array
from support import assert_equal, assert_matches, function, observe, rand, run_python
from torch import nn

import gradwright as gw
from gradwright._backends.python import operators
from gradwright._ship.inspect import describe_file

TESTS = str(Path(numpy_functions.__file__).parent)
# PyTorch's compilers warn about their own insides.
pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|The .grad attribute of a Tensor)")


@pytest.mark.parametrize("name", ["model.pt", "model.pt2"])
def test_a_file_runs_in_a_fresh_process_at_another_size(name, tmp_path):
    model, x = Mixed(), rand(9, 6)
    shipment = gw.ship(model, rand(6, 6), tmp_path / name, backend="python")
    assert {function.backend for function in shipment.functions} == {"python"}
    for text in (str(shipment), "\n".join(describe_file(tmp_path / name))):
        assert "loading imports numpy_functions.Power" in text and "C++ and stock torch can't" in text
    torch.save(x, tmp_path / "x")
    code = """
        import sys, torch, gradwright
        sys.path.append(sys.argv[2])
        model = gradwright.load(sys.argv[1])
        from support import observe
        seen = observe(model, (torch.load("x"),))
        model(torch.load("x"))[0].sum().backward()
        torch.save((seen, model.shift.grad), "seen")
    """
    run_python(code, name, TESTS, cwd=tmp_path)
    seen, grad = torch.load(tmp_path / "seen")
    expected = observe(model, (x,))
    assert_equal([seen["outputs"], seen[1][0], grad], [expected["outputs"], expected[1][0], None])


class Plain(nn.Module):
    def forward(self, x, y):
        return Reverse.apply(x), TanhInPlace.apply(y)


def test_a_scripted_model_has_eagers_aliases_and_second_derivatives():
    scripted = gw.script(Plain(), (rand(3), rand(3).detach()), backend="python")
    x, y = rand(4), torch.ones(4)
    view, same = scripted(x, y)
    assert view.data_ptr() == x.data_ptr() and same is y
    assert_equal(y, torch.ones(4).tanh())
    assert_matches(lambda y: scripted(x, y * 2)[1], lambda y: TanhInPlace.apply(y * 2), rand(5), order=2)


def test_an_exported_gradient_survives_decompositions_and_compilation():
    model = Mixed()
    program = gw.export(model, rand(4, 6), backend="python")
    decomposed = program.run_decompositions().module()
    for call in (decomposed, torch.compile(program.module(), backend="aot_eager")):
        assert_matches(lambda x, call=call: call(x), lambda x: model(x), rand(3, 6))


def test_vjp_and_the_memory_that_its_calls_hold():
    model, x, cotangent = Mixed(), rand(7, 6), torch.randn(7, 4)
    module = gw.export(model, rand(5, 6), backend="python", vjp=True).module()
    spectrum, order = model(x)
    assert_equal(module(x, cotangent), [spectrum, order, *torch.autograd.grad(spectrum, x, cotangent)])
    gc.collect()
    assert not operators._graphs


def test_a_guessed_shape_is_guarded_and_torchscript_needs_no_guess():
    x = torch.tensor([1.0, -1.0, 2.0], requires_grad=True)

    def model(x):
        return Positives.apply(x) * 2

    assert_matches(gw.script(model, x, backend="python"), model, rand(20))
    with pytest.raises(RuntimeError, match=r"assuming that Positives returns torch.float32\[2\]"):
        gw.export(model, x, backend="python").module()(x.abs())


def test_sizes_as_arguments_and_a_number_as_a_result():
    def forward(ctx, x, shape, count, dtype):
        ctx.shape = shape
        return torch.from_numpy(np.repeat(array(x).sum(), 2 * count)).to(dtype), int(array(x).max() > 5)

    fn = function(forward, lambda ctx, grad, _: (grad.sum().expand(ctx.shape), None, None, None))

    def model(x):
        return fn.apply(x, x.shape, x.size(0), x.dtype)

    scripted, exported = (convert(model, rand(3, 4), backend="python") for convert in (gw.script, gw.export))
    for call in (scripted, exported.module()):
        assert_matches(call, model, rand(5, 2))
        with pytest.raises(RuntimeError, match="returns 0 as output 1"):
            call(torch.full((3, 4), 9.0))


def test_numpys_random_numbers_are_drawn_at_each_call_and_its_state_is_left():
    np.random.seed(5)
    scripted = gw.script(lambda x: Noise.apply(x), rand(3), backend="python")
    drawn = scripted(torch.ones(2, dtype=torch.float64))
    np.random.seed(5)
    assert_equal(drawn, torch.from_numpy(np.random.rand(2)))


@pytest.fixture(autouse=True)
def retained_graphs():
    """The comparison retains each graph, which a compiled backward allows only with this."""
    with importlib.import_module("torch._functorch.config").patch(donated_buffer=False):
        yield


def test_it_compiles_into_one_graph():
    ops = {fn: gw.compile(fn, backend="python") for fn in (Reverse, TanhInPlace, Spectrum, Noise)}
    reverse, tanh, spectrum, noise = ops.values()

    def model(x, reverse=reverse, tanh=tanh, spectrum=spectrum, noise=noise):
        y = reverse.apply(x) * 2
        tanh.apply(y)
        return spectrum.apply(y + noise.apply(x) - noise.apply(x))

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for shape in ((3, 6), (4, 8), (5, 10)):
        x, seen = rand(*shape), []
        for call in (compiled, lambda x: model(x, *ops), model):
            np.random.seed(0)
            seen.append(observe(call, (x,)))
        assert_equal(seen[::2], [seen[1]] * 2)
    assert (reverse.backend, isinstance(reverse, gw.Op)) == ("python", True)
    assert pickle.loads(pickle.dumps(copy.deepcopy(reverse))).backend == "python"


def test_a_function_that_rejects_made_up_values_compiles_after_one_call():
    def forward(ctx, x, gain):
        assert (array(x) < 0).all()
        return torch.from_numpy(np.log(-array(x)) * gain)

    fn, x = function(forward, lambda ctx, grad: (grad, None)), -rand(3).abs()
    op = gw.compile(fn, backend="python")
    compiled = torch.compile(lambda x, gain: op(x, gain), fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="Call it once before"):
        compiled(x, 2.0)
    op(x, 2.0)
    for gain in (2.0, 3.0, 4.0):
        assert_matches(compiled, fn.apply, x, gain)


def test_an_object_among_the_arguments_breaks_the_graph_and_no_more():
    op, options = gw.compile(Power, backend="python"), Options(2)
    compiled = torch.compile(lambda x: op(x, x, 1.0, "", options) * 2, backend="aot_eager")
    assert_matches(compiled, lambda x: Power.apply(x, x, 1.0, "", options) * 2, rand(3))


MODULE = """
import torch

def helper(x):
    return x.numpy() * 2

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(helper(x.detach()))

    @staticmethod
    def backward(ctx, grad):
        return grad
"""


def test_loading_needs_the_same_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def install(text):
        (tmp_path / "doubling.py").write_text(text)
        sys.modules.pop("doubling", None)
        importlib.invalidate_caches()

    install(MODULE)
    double = importlib.import_module("doubling").Double
    gw.script(lambda x: double.apply(x), rand(3), backend="python").save(tmp_path / "model.pt")
    assert "  doubling.Double" in describe_file(tmp_path / "model.pt")
    install(MODULE.replace("* 2", "*  2  # Only the layout differs."))
    assert_equal(gw.load(tmp_path / "model.pt")(torch.ones(2)), torch.full((2,), 2.0))
    for text, words in (
        (MODULE.replace("* 2", "* 3"), "has changed since"),
        (MODULE.replace("Double", "Twice"), "no longer exists"),
        ("import a_package_that_is_missing", "can't be imported .*a_package_that_is_missing"),
    ):
        install(text)
        with pytest.raises(gw.GradwrightError, match=words):
            gw.load(tmp_path / "model.pt")
    install("")


def test_files_of_format_1_still_open(tmp_path):
    shutil.unpack_archive(Path(TESTS, "stored", "samples", "python-1.zip"), tmp_path)
    code = """
        import torch, gradwright
        for name in ("model.pt", "model.pt2"):
            x = torch.ones(2, requires_grad=True)
            y = gradwright.load(name)(x)
            print(y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist())
    """
    assert run_python(code, cwd=tmp_path) == "[3.0, 3.0] [-1.0, -1.0]\n" * 2


def logs(ctx, x, log):
    log.append(1)
    return x * 2


LOCAL, LOGS = function(lambda ctx, x: x * 2), function(logs, lambda ctx, grad: (grad, None))


@pytest.mark.parametrize(
    ("model", "name", "words"),
    [
        (lambda x: Reverse.apply(x), "model.onnx", "an ONNX engine can't run"),
        (lambda x: LOCAL.apply(x), "model.pt", "another process can't import"),
        (lambda x: LOGS.apply(x, []), "model.pt", "changes an object among its arguments"),
        (lambda x: Power.apply(x, x, 1.0, "", Options(x)), "model.pt", "argument 5 of Power can't be stored"),
        (lambda x: torch.autograd.grad(Reverse.apply(x).sum(), x), "model.pt2", "differentiates through Reverse"),
    ],
)
def test_refusals(model, name, words, tmp_path):
    with pytest.raises(gw.GradwrightError, match=words):
        gw.ship(model, rand(3), tmp_path / name, backend="python")
    assert not os.listdir(tmp_path)


def test_it_is_used_only_when_named_and_a_refusal_names_it():
    with pytest.raises(gw.Unsupported, match='backend="python"'):
        gw.script(lambda x: Reverse.apply(x), rand(3))
    with pytest.raises(gw.Unsupported, match="for one Function"):
        gw.compile(Mixed(), backend="python")
