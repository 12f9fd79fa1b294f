"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..graph import Graph, Tensor, wide
from .table import rule

_STAND_INS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}


def operands(g: Graph, out: Any, *given: Any) -> list[Tensor]:
    """In the dtype that `out` is computed in."""
    if not out.dtype.is_floating_point:
        return [g.value(x, out.dtype).widened() for x in given]
    return [g.value(x.to(out.dtype) if isinstance(x, Tensor) and x.rank else x, wide(out.dtype)) for x in given]


def elementwise(names: str, count: int, function: Callable[..., Tensor]) -> None:
    rule(names)(lambda g, out, *args: function(*operands(g, out, *args[:count])))


def trunc(x: Tensor) -> Tensor:
    return x.graph.where(x > 0, x.op("Floor"), x.op("Ceil"))


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Eager raises where it divides an integer by zero."""
    result = a / b
    if not a.dtype.is_floating_point and not b.integer:
        a.graph.require(~b.eq(0).any() | result.numel().eq(0), "ZeroDivisionError: an integer is divided by zero")
    return result


def fmod(a: Tensor, b: Tensor) -> Tensor:
    return a.op("Mod", b, fmod=1) if a.dtype.is_floating_point else a - _quotient(a, b) * b


def _wraps(rest: Tensor, b: Tensor) -> Tensor:
    return ~rest.eq(0) & ((rest < 0) ^ (b < 0))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    return a.graph.where(_wraps(rest, b), rest + b, rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """As Python has it: `1 // 0.1` is 9."""
    rest = fmod(a, b)
    if not a.dtype.is_floating_point:
        return a / b - _wraps(rest, b)
    quotient = (a - rest) / b - _wraps(rest, b)
    floor = quotient.op("Floor")
    return a.graph.where(b.eq(0), a / b, floor + (quotient - floor > 0.5))


def is_negative(x: Tensor) -> Tensor:
    """True for -0.0 too, and false for every NaN. No operator of ONNX shows the sign of that."""
    return (x < 0) | (x.op("Reciprocal") < 0) if x.dtype.is_floating_point else x < 0


def with_sign(x: Tensor, negative: Tensor) -> Tensor:
    """`Where` would lose the sign of a zero."""
    return x * x.graph.where(negative, -1, 1, x.dtype)


def _copysign(a: Tensor, b: Tensor) -> Tensor:
    a.graph.assume(~(b.isnan() & (abs(a) > 0)).any(), "copysign gives no number the sign of a NaN")
    return with_sign(abs(a), is_negative(b))


@rule("signbit")
def _signbit(g: Graph, out: Any, x: Tensor) -> Tensor:
    if x.dtype.is_floating_point:
        g.assume(~x.widened().isnan().any(), "signbit gets no NaN")
    return is_negative(x.widened())


def _scaled(g: Graph, out: Any, x: Any, factor: Any) -> Tensor:
    x, scale = operands(g, out, x, factor)
    return x if isinstance(factor, int | float) and factor == 1 else x * scale  # type: ignore[no-any-return]


rule("add")(lambda g, out, a, b, alpha=1: operands(g, out, a)[0] + _scaled(g, out, b, alpha))
rule("sub")(lambda g, out, a, b, alpha=1: operands(g, out, a)[0] - _scaled(g, out, b, alpha))
rule("rsub")(lambda g, out, a, b, alpha=1: operands(g, out, b)[0] - _scaled(g, out, a, alpha))
elementwise("mul", 2, operator.mul)
elementwise("neg", 1, operator.neg)
elementwise("abs", 1, abs)
elementwise("reciprocal", 1, lambda x: x.op("Reciprocal"))
elementwise("sqrt", 1, lambda x: x.op("Sqrt"))
elementwise("rsqrt", 1, lambda x: x.op("Sqrt").op("Reciprocal"))
elementwise("sign sgn", 1, lambda x: (x > 0).to(x.dtype) - (x < 0))
elementwise("maximum clamp_min", 2, Tensor.maximum)
elementwise("minimum clamp_max", 2, Tensor.minimum)
elementwise("relu", 1, lambda x: x.op("Relu") if x.dtype.is_floating_point else x.maximum(0))
elementwise("fmod", 2, fmod)
elementwise("remainder", 2, remainder)
elementwise("floor_divide", 2, floor_divide)
elementwise("copysign", 2, _copysign)
elementwise("angle", 1, lambda x: x.graph.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi))
elementwise("fmax", 2, lambda a, b: a.graph.where((a > b) | ~b.eq(b), a, b))
elementwise("fmin", 2, lambda a, b: a.graph.where((a < b) | ~b.eq(b), a, b))
rule("isnan")(lambda g, out, x: x.isnan() if x.dtype.is_floating_point else g.full([x.sizes()], False, torch.bool))
rule("isinf")(lambda g, out, x: x.isinf() if x.dtype.is_floating_point else g.full([x.sizes()], False, torch.bool))
rule("where.self where.Scalar where.ScalarSelf where.ScalarOther")(
    lambda g, out, condition, a, b: g.where(condition.to(torch.bool), a, b, out.dtype)
)
rule("masked_fill")(lambda g, out, x, mask, value: g.where(mask, value, x, out.dtype))
rule("logical_not")(lambda g, out, x: ~x.to(torch.bool))


@rule("div")
def _divide(g: Graph, out: Any, a: Any, b: Any, mode: str | None = None) -> Tensor:
    first, second = operands(g, out, a, b)
    if mode == "floor":
        return floor_divide(first, second)
    return trunc(first / second) if mode == "trunc" and out.dtype.is_floating_point else _quotient(first, second)


def _rounding(step: Callable[[Tensor], Tensor], g: Graph, out: Any, x: Tensor, decimals: int = 0) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    x, scale = x.widened(), 10.0 ** abs(decimals)
    return step(x) if not decimals else step(x * scale) / scale if decimals > 0 else step(x / scale) * scale


for _name in ("Floor", "Ceil", "Round"):
    rule(_name.lower())(functools.partial(_rounding, operator.methodcaller("op", _name)))
rule("trunc")(functools.partial(_rounding, trunc))


@rule("clamp hardtanh")
def _clamp(g: Graph, out: Any, x: Tensor, low: Any, high: Any) -> Tensor:
    (x,) = operands(g, out, x)
    x = x if low is None else x.maximum(*operands(g, out, low))
    return x if high is None else x.minimum(*operands(g, out, high))


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since `Pow` goes through a double."""
    g = base.graph
    if exponent.integer in (1, 2, 3):
        return functools.reduce(operator.mul, [base] * exponent.integer)

    def step(_: Tensor, result: Tensor, factor: Tensor, rest: Tensor) -> list[Tensor]:
        half = rest / 2
        return [(half > 0).any(), g.where((half * 2).eq(rest), result, result * factor), factor * factor, half]

    result = g.loop(None, [(base + exponent) * 0 + 1, base, abs(exponent)], step, True)[0]
    return g.where((exponent < 0) & ~abs(base).eq(1), 0, result)


@rule("pow")
def _power(g: Graph, out: Any, a: Any, b: Any) -> Tensor:
    base, exponent = operands(g, out, a, b)
    if not out.dtype.is_floating_point:
        return integer_power(base, g.value(b, base.dtype) if isinstance(b, int) else exponent)
    if isinstance(b, int | float) and b in (1, 2, 3):
        return functools.reduce(operator.mul, [base] * int(b))
    if isinstance(b, int | float) and b in (0.5, -0.5, -1, -2):
        result = base.op("Sqrt") if abs(b) == 0.5 else base if b == -1 else base * base
        return result if b > 0 else result.op("Reciprocal")
    return base**exponent


def common_dtype(a: Any, b: Any) -> torch.dtype:
    """What eager converts two tensors or numbers to, before it compares them."""
    return torch.result_type(*(x.fake if isinstance(x, Tensor) else _STAND_INS.get(type(x), x) for x in (a, b)))


def _compare(test: Callable[[Tensor, Tensor], Tensor], g: Graph, out: Any, a: Any, b: Any) -> Tensor:
    dtype = common_dtype(a, b)
    return test(g.value(a, dtype).widened(), g.value(b, dtype).widened())


for _name in ("lt", "le", "gt", "ge"):
    rule(_name)(functools.partial(_compare, getattr(operator, _name)))
rule("eq")(functools.partial(_compare, Tensor.eq))
rule("ne")(functools.partial(_compare, lambda a, b: ~a.eq(b)))


def _logical(name: str, g: Graph, out: Any, *args: Any) -> Tensor:
    return g.op(name, *(g.value(x, torch.bool) for x in args))


def _bitwise(name: str, g: Graph, out: Any, *args: Any) -> Tensor:
    return g.op(name if out.dtype is torch.bool else f"Bitwise{name}", *(g.value(x, out.dtype) for x in args))


for _name in ("And", "Or", "Xor"):
    rule(f"logical_{_name.lower()}")(functools.partial(_logical, _name))
    rule(f"bitwise_{_name.lower()}")(functools.partial(_bitwise, _name))
rule("bitwise_not")(functools.partial(_bitwise, "Not"))


def _two_to(count: Tensor) -> Tensor:
    powers = count.graph.value([*(2**n for n in range(63)), -(2**63), 0], torch.int64)
    return powers.take(count.graph.where(count < 0, 64, count.minimum(64)))


def _shift_right(a: Tensor, count: Tensor) -> Tensor:
    a = a.to(torch.int64)
    step = _two_to(count.minimum(62).maximum(0))
    return a.graph.where((count > 62) | (count < 0), -(a < 0).to(a.dtype), (a - a.op("Mod", step)) / step)


elementwise("bitwise_left_shift __lshift__", 2, lambda a, count: _two_to(count) * a)
elementwise("bitwise_right_shift __rshift__", 2, _shift_right)


@rule("nan_to_num")
def _nan_to_num(g: Graph, out: Any, x: Tensor, nan: Any, high: Any, low: Any) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    limits, x = torch.finfo(x.dtype), x.widened()
    result = g.where(x.eq(math.inf), limits.max if high is None else high, x, x.dtype)
    result = g.where(x.eq(-math.inf), limits.min if low is None else low, result, x.dtype)
    return g.where(x.isnan(), 0 if nan is None else nan, result, x.dtype)


@rule("_assert_async")
def _assert(g: Graph, out: Any, condition: Tensor, message: str = "an assertion holds") -> None:
    g.require(condition, message)


# The first is about dtypes, which are fixed. The others come with an `_assert_scalar`.
rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")(lambda g, out, *args: None)
rule("item _local_scalar_dense")(lambda g, out, x: x.reshape())
