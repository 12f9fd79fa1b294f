"""Whichever way a Function reads a value from outside, a change to it is seen."""

import contextvars
import copy
import dataclasses
import functools
import operator
import types
import weakref

import numpy as np
import pytest
import torch
from support import assert_matches, function, rand

import gradwright as gw


class Config:
    def __init__(self, gain=1.0):
        self.gain = gain

    def scale(self, x):
        return x * self.gain

    @property
    def double(self):
        return self.gain * 2


class Derived(Config):
    @property
    def double(self):
        return super().double + 1


class Protocols(Config):
    def __bool__(self):
        return self.gain > 1

    def __iter__(self):
        return iter([self.gain])

    def __contains__(self, item):
        return item == self.gain

    def __float__(self):
        return self.gain

    def __rsub__(self, other):
        return other - self.gain

    def __radd__(self, other):
        return other + self.gain

    def __neg__(self):
        return -self.gain


@dataclasses.dataclass
class Record:
    gain: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


READERS = {
    "attribute": (Config, lambda x, c: x * c.gain),
    "namespace": (functools.partial(types.SimpleNamespace, gain=1.0), lambda x, c: x * c.gain),
    "slots": (Slotted, lambda x, c: x * c.gain),
    "method": (Config, lambda x, c: c.scale(x)),
    "property": (Config, lambda x, c: x * c.double),
    "super": (Derived, lambda x, c: x * c.double),
    "vars": (Config, lambda x, c: x * vars(c)["gain"]),
    "map": (Config, lambda x, c: sum(map(lambda t: t * c.gain, [x, x]))),  # noqa: C417
    "mapped method": (Config, lambda x, c: sum(map(c.scale, [x, x]))),
    "key": (Config, lambda x, c: x * min([1.0, 3.0], key=lambda n: abs(n - c.gain))),
    "computed name": (Config, lambda x, c: x * sum(map(lambda n: getattr(c, n), ["gain"]))),  # noqa: C417
    "attrgetter": (Config, lambda x, c: x * operator.attrgetter("gain")(c)),
    "format": (Config, lambda x, c: x * float("{.gain}".format(c))),  # noqa: UP032
    "copy": (Config, lambda x, c: x * copy.copy(c).gain),
    "equality": (Record, lambda x, c: x * (2 if c in [Record(1.0)] else 3)),
    "astuple": (Record, lambda x, c: x * dataclasses.astuple(c)[0]),
    "truth": (Protocols, lambda x, c: x * (2 if c else 3)),
    "iteration": (Protocols, lambda x, c: x * sum(c)),
    "unpacking": (Protocols, lambda x, c: torch.mul(x, *c)),
    "membership": (Protocols, lambda x, c: x * (2 if 1.0 in c else 3)),
    "float": (Protocols, lambda x, c: x * float(c)),
    "reflected": (Protocols, lambda x, c: x * (5 - c)),
    "sum": (Protocols, lambda x, c: x * sum([c, c])),
    "unary": (Protocols, lambda x, c: x * -c),
}


@pytest.mark.parametrize("given", ["argument", "new argument", "closure"])
@pytest.mark.parametrize("name", READERS)
def test_an_objects_attribute(name, given):
    make, read = READERS[name]
    outer = config = make()
    fn = function(lambda ctx, x, c: read(x, outer if c is None else c), lambda ctx, grad: (grad, None))
    op = gw.compile(fn)
    for gain in (1.0, 3.0, 1.0):
        config = make() if given == "new argument" else config
        config.gain = gain
        assert_matches(op, fn.apply, rand(2), None if given == "closure" else config)
        assert op.backend == "native"


def value(op, *args):
    return op(torch.ones(()), *args).item()


def gradient(output, x):
    return torch.autograd.grad(output, x)[0].item()


def test_code_that_is_replaced():
    def helper(x, gain=2.0, *, settings={"bias": 0.0}):  # noqa: B006
        return x * gain + settings["bias"]

    class Scale:
        factor = property(lambda self: 1.0)

        def __call__(self, x):
            return x * self.factor

    scale, bound = Scale(), functools.partial(torch.add, other=0.0)
    fn = function(lambda ctx, x: bound(scale(helper(x))))
    op, x = gw.compile(fn, backend="native"), rand()
    changes = [
        lambda: None,
        lambda: helper.__kwdefaults__["settings"].update(bias=1.0),
        lambda: setattr(helper, "__defaults__", (3.0,)),
        lambda: setattr(helper, "__code__", (lambda x, gain, *, settings: x * gain * 5).__code__),
        lambda: setattr(Scale, "factor", property(lambda self: 2.0)),
        lambda: setattr(Scale, "__call__", lambda self, x: -x),
        lambda: bound.keywords.update(other=100.0),
    ]
    assert [change() or value(op) for change in changes] == [2, 3, 4, 15, 30, -15, 85]
    fn.backward = staticmethod(lambda ctx, grad: grad * 9)
    assert gradient(op(x), x) == 9


def test_a_context_variable_a_view_of_a_dict_and_a_modules_hook():
    variable, table, layer = contextvars.ContextVar("gain", default=1.0), {"a": 1.0}, torch.nn.Identity()
    view = table.values()
    op = gw.compile(function(lambda ctx, x: layer(x * variable.get() * sum(view))), backend="native")
    assert value(op) == 1
    variable.set(2.0)
    assert value(op) == 2
    table["a"] = 3.0
    assert value(op) == 6
    layer.register_forward_hook(lambda module, args, output: -output)
    assert value(op) == -6


def keep(ctx, x, config):
    ctx.config = config
    return x.clone()


@pytest.mark.parametrize("where", ["closure", "attribute", "attribute of another object", "cell of another lambda"])
def test_a_callable_that_changes_before_backward_raises_once(where):
    def make():
        act = torch.sin
        config = Config(act) if "attribute" in where else lambda t: act(t)

        def change():
            nonlocal act, surrogate
            act = surrogate = config.gain = torch.cos

        return config, change

    surrogate = torch.sin
    backward = {
        "closure": lambda ctx, grad: (surrogate(grad), None),
        "cell of another lambda": lambda ctx, grad: (ctx.config(grad), None),
    }.get(where, lambda ctx, grad: (ctx.config.gain(grad), None))
    op, x = gw.compile(function(keep, backward)), rand()
    if "another" in where:
        op(x, make()[0])
    config, change = make()
    output = op(x, config)
    change()
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        gradient(output, x)
    assert op._recordings == 1 and gradient(op(x, config), x) == pytest.approx(0.5403023)


def test_the_keywords_of_a_partial_that_change_before_backward():
    op, x = gw.compile(function(keep, lambda ctx, grad: (ctx.config(grad), None))), rand()
    output = op(x, scale := functools.partial(torch.mul, other=2.0))
    scale.keywords["other"] = 3.0
    with pytest.raises(gw.Unsupported, match="changed after the compiled forward"):
        gradient(output, x)
    assert gradient(op(x, scale), x) == 3


def closure(gain):
    return lambda t: t * gain


def with_default(gain):
    return lambda t, gain=gain: t * gain


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Config, lambda x, c: c.scale(x)),
        (lambda gain: Config([(slice(0, 1), Record(gain))]), lambda x, c: x * c.gain[0][1].gain),
        (closure, lambda x, f: f(x)),
        (with_default, lambda x, f: f(x)),
        (lambda gain: Config(gain).scale, lambda x, f: f(x)),
        (lambda gain: functools.partial(torch.mul, other=gain), lambda x, f: f(x)),
    ],
)
def test_an_argument_that_is_made_anew_for_each_call_is_recorded_once(make, read):
    op = gw.compile(function(lambda ctx, x, given: read(x, given), lambda ctx, grad: (grad, None)), backend="native")
    assert [value(op, make(gain)) for gain in (2.0, 2.0, 3.0, 2.0, 3.0)] == [2, 2, 3, 2, 3]
    assert op._recordings == 2


SPECIAL = Config()
WEAK = weakref.WeakSet([SPECIAL])


@functools.cache
def is_special(config):
    return config is SPECIAL


@pytest.mark.parametrize(
    "test",
    [
        lambda c: c is SPECIAL,
        lambda c: c == SPECIAL,
        lambda c: [c] == [SPECIAL],
        lambda c: c in (SPECIAL,),
        lambda c: SPECIAL in (item for item in [c]),
        lambda c: SPECIAL in {item for item in [c] if item},
        lambda c: {SPECIAL: True}.get(c),
        lambda c: [c].count(SPECIAL),
        lambda c: id(c) == id(SPECIAL),
        lambda c: c.scale == SPECIAL.scale,
        lambda c: c in WEAK,
        is_special,
    ],
)
def test_an_object_whose_identity_matters_has_no_stand_in(test):
    fn = function(lambda ctx, x, config: x * (2 if test(config) else 3), lambda ctx, grad: (grad, None))
    for configs in ([Config(), SPECIAL], [SPECIAL, Config()]):
        op = gw.compile(fn, backend="native")
        assert [value(op, config) for config in configs] == [2 if config is SPECIAL else 3 for config in configs]


@pytest.mark.parametrize("number", [float, np.float64])
def test_a_float_stays_free_where_only_a_size_is_assumed(number):
    def forward(ctx, x, slope):
        ctx.slope = slope
        return (y := x * slope) * (1.0, 2.0, 3.0)[y.size(0)]

    fn = function(forward, lambda ctx, grad: (grad / ctx.slope, None))
    op = gw.compile(fn)
    for slope in (0.5, 2.0, 4.0):
        assert_matches(op, fn.apply, rand(2), number(slope))
    assert (op._recordings, op.backend) == (1, "native")


def test_a_float_that_decides_a_size_is_fixed():
    def forward(ctx, x, limit):
        ctx.save_for_backward(torch.arange(limit))
        return x.clone()

    fn = function(forward, lambda ctx, grad: (grad * (1.0, 2.0, 3.0)[len(ctx.saved_tensors[0])], None))
    op = gw.compile(fn)
    for limit in (1.0, 2.0):
        assert_matches(op, fn.apply, rand(2), limit)
        assert op.backend == "native"


def test_the_sign_of_a_zero():
    config = Config(0.0)
    op = gw.compile(function(lambda ctx, x: 1 / (x * config.gain)), backend="native")
    assert value(op) == float("inf")
    config.gain = -0.0
    assert value(op) == float("-inf")


@pytest.mark.filterwarnings("ignore:torch.is_autocast_cpu_enabled")
@pytest.mark.parametrize(
    ("query", "context"),
    [
        (lambda: torch.get_autocast_dtype("cpu") is torch.float16, lambda: torch.autocast("cpu", torch.float16)),
        (torch.is_autocast_cpu_enabled, lambda: torch.autocast("cpu")),
        (torch.is_inference_mode_enabled, torch.inference_mode),
        (torch.is_anomaly_enabled, lambda: torch.autograd.set_detect_anomaly(True)),
    ],
)
def test_a_setting_of_pytorchs(query, context):
    op = gw.compile(function(lambda ctx, x: x * (2 if query() else 3)))
    for _ in range(2):
        with context():
            assert value(op) == 2
        assert (value(op), op.backend) == (3, "native")


def test_an_attribute_that_backward_does_not_name_may_change():
    config, x = Config(2.0), rand()
    config.calls = 0
    op = gw.compile(function(keep, lambda ctx, grad: (sum(map(ctx.config.scale, [grad])), None)), backend="native")
    for _ in range(2):
        output = op(x, config)
        config.calls += 1
        assert gradient(output, x) == 2
    assert op._recordings == 1
