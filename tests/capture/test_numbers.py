"""Python's numbers, in every target: each gives Python's result, or raises where that needs more than it has."""

import importlib.util
import itertools
import math

import pytest
import torch
from support import capture, function, rand, recorded, run_python

import gradwright as gw
from gradwright._ir.graph import Guard, walk

FLOATS = [0.0, 1.0, -1.0, 0.1, 0.5, 2.5, -3.5, 0.49999999999999994, 1e-20, 2.0**53, 1e19, -1e300, math.inf, math.nan]
INTS = [0, 1, -1, 3, -7, 64, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63)]
# `a` and `b` are floats, and `i` and `j` integers.
EXPRESSIONS = [
    *("a / b", "a // b", "a % b", "min(a, b)", "max(a, b)", "a ** b", "int(a)", "round(a)", "math.floor(a)"),
    *("math.ceil(a)", "math.sqrt(a)", "math.asin(a)", "math.expm1(a)", "i + j", "i - j", "i * j", "i // j", "i % j"),
    *("-i", "abs(i)", "i / j", "int(i < a)", "int(a == i)", "i % a", "divmod(i, j)[0]", "divmod(a, b)[1]"),
    *("i ** 2 % 7", "sum([i, j])"),
]
SCRIPTED = [*EXPRESSIONS, "i << (j % 70)", "i >> (j % 70)"]
MODEL = """
import math
import torch

def model(floats, ints):
    a, b, i, j = {numbers}
    result = {expression}
    return torch.full([1], result, dtype=torch.{dtype})
"""
TYPED = "float(floats[0]), float(floats[1]), int(ints[0]), int(ints[1])"
UNTYPED = "floats[0].item(), floats[1].item(), ints[0].item(), ints[1].item()"
EXAMPLE = torch.tensor([0.75, 2.0], dtype=torch.float64), torch.tensor([5, 2])


def model_of(expression, folder, numbers=TYPED):
    is_int = type(eval(expression, {"a": 0.75, "b": 2.0, "i": 5, "j": 2, "math": math})) is int
    path = folder / f"model_{len(list(folder.iterdir()))}.py"
    path.write_text(MODEL.format(numbers=numbers, expression=expression, dtype="int64" if is_int else "float64"))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.model


def faults(call, model, expression):
    """Each choice of numbers for which `call` returns another result than Python, or raises without need."""
    names = compile(expression, "", "eval").co_names
    axes = [values if name in names else [1] for name, values in zip("abij", [FLOATS] * 2 + [INTS] * 2, strict=True)]
    found = []
    for a, b, i, j in itertools.product(*axes):
        args, outcomes = (torch.tensor([a, b], dtype=torch.float64), torch.tensor([i, j])), []
        for each in (model, call):
            try:
                outcomes.append(each(*args).item())
            except Exception:
                outcomes.append(None)
        expected, actual = outcomes
        is_complex = "a ** b" in expression and a < 0
        is_long = max(abs(i), abs(j)) >= 2**31 or abs(expected or 0) >= 2**53 or is_complex
        is_rounded = "math" in names or "**" in expression
        is_close = is_rounded and None not in outcomes and math.isclose(actual, expected, rel_tol=1e-14)
        if not (repr(actual) == repr(expected) or actual == expected or is_close or (actual is None and is_long)):
            found.append((expression, a, b, i, j, expected, actual))
    return found


def traced(model):
    return lambda floats, ints: model(floats, ints)


def as_function(model, engine):
    return recorded(function(lambda ctx, *args: model(*args), lambda ctx, grad: (None, None)), engine, *EXAMPLE)


def shipped(model, path):
    gw.ship(traced(model), EXAMPLE, path)
    return gw.load(path)


@pytest.mark.parametrize("numbers", [TYPED, UNTYPED], ids=["typed", "untyped"])
def test_a_scripted_model(numbers, tmp_path):
    found = []
    for expression in SCRIPTED:
        model = model_of(expression, tmp_path, numbers)
        found += faults(gw.script(model, EXAMPLE), model, expression)
    assert found == []


TARGETS = {
    "interpreter": lambda model, folder: as_function(model, "interpreter"),
    "portable": lambda model, folder: as_function(model, "portable"),
    "native": lambda model, folder: as_function(model, "native"),
    "exported": lambda model, folder: gw.export(model, EXAMPLE).module(),
    "onnx": lambda model, folder: shipped(model, folder / "model.onnx"),
}
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("native", "exported", "onnx")]


@pytest.mark.parametrize("target", ["interpreter", "portable", *SLOW])
def test_a_recording(target, tmp_path):
    found = []
    for expression in EXPRESSIONS:
        model = model_of(expression, tmp_path)
        found += faults(TARGETS[target](model, tmp_path), model, expression)
    assert found == []


def fourth_power(x):
    n = x.size(0)
    return x[:1] / float(n * n * n * n)


def per_row(x):
    return x.sum() * (1 / x.size(0))


@pytest.mark.parametrize("suffix", ["pt", *(pytest.param(s, marks=pytest.mark.slow) for s in ("pt2", "onnx"))])
def test_sizes_stay_free_and_raise_only_where_they_must(suffix, tmp_path):
    gw.ship(lambda x: fourth_power(x) + per_row(x), torch.ones(4), tmp_path / f"model.{suffix}")
    code = """
        import sys, torch, gradwright as gw
        model = gw.load(sys.argv[1])
        for size in (1, 10, 100_000, 0):
            try:
                print(round(model(torch.ones(size)).item(), 4))
            except Exception:
                print("raises")
    """
    first, second, huge, empty = run_python(code, tmp_path / f"model.{suffix}").split()
    assert (first, second, empty) == ("2.0", "1.0001", "raises") and huge in ("raises", "1.0")


def test_a_guard_that_cannot_fail_is_left_out():
    def forward(ctx, x):
        batch, height, width = x.shape
        total = x.new_zeros(batch * height * width + 2 * x.size(0) - 1)[: math.ceil(height / 2) + width // 3]
        for index in range(batch):
            total = total + (index + 1) / (width + 1) + int(math.sqrt(height))
        return total

    (program,) = capture(function(forward), rand(2, 3, 4)).programs
    assert [node.message for node in walk(program.forward) if isinstance(node, Guard) and node.mirrors_raise] == []


def hashed(ctx, x):
    state = x.size(0)
    for _ in range(20):
        state = (state * 6364136223846793005 + 1) % 2**64
    return x * (state % 1000) + (x.size(0) < 10**30)


def test_integers_that_are_long_in_the_example_are_pythons_under_a_guard():
    fn, x = function(hashed), rand(3)
    apply = recorded(fn, "portable", x)
    assert torch.equal(apply(x), fn.apply(x))
    with pytest.raises(torch.jit.Error, match=r"x.size\(0\) is 3"):
        apply(rand(4))


class Levels(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0.25

    def forward(self, x):
        bounds = torch.tensor([[self.step, float(x.max())]], dtype=torch.float64)
        return bounds * (float(x.max()) // self.step) + torch.tensor([0.1, 0.2], dtype=torch.float64)


def test_a_scripted_model_keeps_its_attributes_and_64_bits():
    model, x = Levels(), torch.tensor([0.3, 1.0], dtype=torch.float64)
    converted = gw.script(model, x * 0.7)
    converted.step = model.step = 0.1
    assert torch.equal(converted(x), model(x))


def test_a_constant_is_not_folded_in_torchscripts_way():
    def model(x):
        return x * (1.0 // 0.1) if x.abs().max() > 1e6 else x

    assert gw.script(model, torch.ones(1))(torch.tensor([2.0**30])).item() == 9 * 2**30


def test_a_long_whole_float_stays_a_float():
    fn = function(lambda ctx, x: x * (x.size(0) * 1e16))
    assert torch.equal(recorded(fn, "portable", rand(3))(torch.ones(5000)), fn.apply(torch.ones(5000)))
