"""The interpreter gives what Python gives."""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util
import math
import operator

import numpy as np
import pytest
import torch
from support import Spike, assert_matches, capture, function, rand, recorded

import gradwright as gw

Pair = collections.namedtuple("Pair", "low high")
TABLE = torch.tensor([1.0, 2.0, 3.0, 4.0])


class Shape(enum.Enum):
    BOX = 1
    BELL = 2


@dataclasses.dataclass
class Config:
    slope: float = 2.0
    shape: Shape = Shape.BELL

    @property
    def width(self):
        return 1 / self.slope


CONFIG = Config()


class Base:
    def __init__(self, x):
        self.x = x

    def value(self):
        return self.x * 2


class Derived(Base):
    def value(self):
        return super().value() + 1

    def __add__(self, other):
        return Derived(self.x + other.x)


def doubled(inner):
    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        return 2 * inner(*args, **kwargs)

    return wrapper


@doubled
def helper(x, /, power=2, *more, shift=0.0, **options):
    return x**power + shift + sum(more) + options.get("extra", 0)


def powers(x):
    for exponent in range(1, 4):
        yield x**exponent


@functools.cache
def cached_table(count):
    return torch.linspace(0, 1, count)


def arguments(ctx, x):
    return helper(x) + helper(x, 3, 1, 2, shift=x, extra=4) + functools.partial(helper, shift=1.0)(*[x], **{"power": 1})


def closures(ctx, x):
    total = x

    def add(amount=1.0):
        nonlocal total
        total = total + amount

    add()
    add(x.size(0))
    return functools.reduce(operator.mul, map(lambda k: total + k, (1, 2)))  # noqa: C417


def containers(ctx, x):
    first, *rest = (x * k for k in range(1, 4))
    table = {name: part for name, part in zip("ab", rest, strict=True) if name != "c"}
    del rest[0]
    pair = Pair(low=first, high=table["b"])
    if (count := len(rest)) == 1:
        return pair.high - pair[0] * count
    return x


def objects(ctx, x):
    summed = Derived(x) + Derived(x * CONFIG.width)
    return summed.value() if CONFIG.shape is Shape.BELL and isinstance(x.size(0), int) else x


def exceptions(ctx, x):
    try:
        scale = {}["missing"]
    except KeyError:
        scale = 3
    finally:
        x = x + 1
    with contextlib.suppress(AttributeError), torch.no_grad():
        scale = ctx.nothing
    return x * scale * getattr(ctx, "nothing", 2)


def generators(ctx, x):
    return sum(powers(x))


def outside_tensors(ctx, x):
    return x * TABLE + cached_table(4) + torch.from_numpy(np.arange(4, dtype=np.float32))


def numpy_numbers(ctx, x):
    return np.float32(2) * x / np.sqrt(2.0) + np.pi


def compared_with_none(ctx, x):
    return x * 2 if x != None and not None == x else x  # noqa: E711, SIM201, SIM300


def nested_function(ctx, x):
    return Spike.apply(x) + x


def left_to_python(ctx, x):
    match CONFIG.shape:
        case Shape.BELL:
            return torch.exp(-x * x * CONFIG.slope).to(x.device)
        case _:
            return x


@pytest.mark.parametrize(
    "forward",
    [
        arguments,
        closures,
        containers,
        objects,
        exceptions,
        generators,
        outside_tensors,
        numpy_numbers,
        compared_with_none,
        nested_function,
        left_to_python,
    ],
)
def test_construct(forward):
    fn = function(forward)
    assert_matches(recorded(fn, "interpreter", rand(3, 4)), fn.apply, rand(5, 4))


def test_a_float_is_never_baked_in():
    fn = function(lambda ctx, x, a: x * math.exp(a) + math.isinf(a), lambda ctx, grad: (grad, None))
    assert_matches(recorded(fn, "interpreter", rand(3), 1.0), fn.apply, rand(3), 2.5)


def test_a_float_that_c_code_reads_is_guarded():
    fn = function(lambda ctx, x, a: x * math.gamma(a), lambda ctx, grad: (grad, None))
    with pytest.raises(RuntimeError, match=r"a is 1\.5"):
        recorded(fn, "interpreter", rand(3), 1.5)(rand(3), 2.5)


def test_a_function_without_source_guards_its_decisions():
    scope = {"torch": torch}
    exec("def forward(ctx, x, a):\n    return x * a / x.shape[0] if x.sum() > -100 else x", scope)
    fn = function(scope["forward"], lambda ctx, grad: (grad, None))
    apply = recorded(fn, "interpreter", rand(3), 2.0)
    assert_matches(apply, fn.apply, rand(3), 5.0)
    for x in (rand(4), torch.full((3,), -100.0)):
        with pytest.raises(RuntimeError, match="assuming that"):
            apply(x, 2.0)


SOURCE = """import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        # é
        return x * 2 if x.max() < 100 else x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad
"""


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("    ", "\t").encode(),
        SOURCE.encode("utf-8-sig"),
        ("# coding: latin-1\n" + SOURCE).encode("latin-1"),
        SOURCE.replace("x", "größe").replace("magröße", "max").replace("ctgröße", "ctx").encode(),
    ],
    ids=["crlf", "tabs", "bom", "latin-1", "non-ascii"],
)
def test_source_as_people_save_it(tmp_path, data):
    (tmp_path / "scale.py").write_bytes(data)
    fn = imported(tmp_path / "scale.py").Scale
    assert_matches(recorded(fn, "native", rand(3)), fn.apply, torch.tensor([500.0], requires_grad=True))


def test_an_edited_file_is_not_trusted(tmp_path):
    path = tmp_path / "scale.py"
    path.write_text(SOURCE, "utf-8")
    fn = imported(path).Scale
    path.write_text(SOURCE.replace("x * 3", "x * 33"), "utf-8")
    with pytest.raises(RuntimeError, match="assuming that"):
        recorded(fn, "interpreter", rand(3))(torch.tensor([500.0]))


def test_only_the_requires_grad_flags_that_matter_make_programs():
    def skips(ctx, grad):
        return tuple(grad * k if needed else None for k, needed in enumerate(ctx.needs_input_grad, 1))

    def differs(ctx, grad):
        return grad * (2 if ctx.needs_input_grad[1] else 3), grad

    assert len(capture(function(lambda ctx, a, b: a + b, skips), rand(2), rand(2)).programs) == 1
    fn = function(lambda ctx, a, b: a + b, differs)
    for engine in ("portable", "native"):
        apply = recorded(fn, engine, rand(2), rand(2))
        assert_matches(apply, fn.apply, rand(2), rand(2))
        assert_matches(apply, fn.apply, rand(2), torch.ones(2))


def test_a_scripted_helper_is_recorded_from_its_python():
    scripted = torch.jit.script(imported_helper)
    fn = function(lambda ctx, x: scripted(x))
    assert_matches(gw.compile(fn, backend="native"), fn.apply, rand(3))


def imported_helper(x):
    return x * 2 + 1
