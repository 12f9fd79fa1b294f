"""Transcendental functions. Those that ONNX lacks, or ONNX Runtime has only roughly, are composed of others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..graph import Graph, Tensor, wide
from .arithmetic import elementwise, is_negative, with_sign
from .table import rule

# B(2), B(4) and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# The asymptotic series of the gamma function are exact from here on. A longer way there would cost float32 digits.
_SHIFTS = {torch.float32: 3, torch.float64: 12}


def _precise(names: str, function: Callable[..., Tensor], count: int = 1, single: str = "") -> None:
    """`single` is ONNX's operator, where that is right for float32."""

    def compute(*args: Tensor) -> Tensor:
        if single and args[0].dtype is torch.float32:
            return args[0].op(single)
        return function(*args)

    elementwise(names, count, compute)


def exp(x: Tensor) -> Tensor:
    return x.op("Exp")


def log(x: Tensor) -> Tensor:
    return x.op("Log")


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def log1p(x: Tensor) -> Tensor:
    """The second factor undoes the rounding of `1 + x`."""
    u = x + 1
    return x.graph.where(u.eq(1) | x.eq(math.inf), x, log(u) * (x / (u - 1)))


def expm1(x: Tensor) -> Tensor:
    u, where = exp(x), x.graph.where
    return where(abs(x) < 0.5, where(u.eq(1), x, (u - 1) * (x / log(u))), u - 1)


def exponents(dtype: torch.dtype) -> tuple[int, int]:
    """Of the least and the largest power of two that a float holds."""
    return (-1074, 1023) if dtype is torch.float64 else (-149, 127)


def _log2(x: Tensor) -> Tensor:
    """Exact at powers of two, which quantisers round."""
    least, largest = exponents(x.dtype)
    whole = (log(x) / math.log(2)).op("Round").maximum(least).minimum(largest)
    return whole + log(x / 2**whole) / math.log(2)


def _log10(x: Tensor) -> Tensor:
    result = log(x) / math.log(10)
    return x.graph.where((10 ** result.op("Round")).eq(x) & (x > torch.finfo(x.dtype).tiny), result.op("Round"), result)


def _atan(x: Tensor) -> Tensor:
    """Float32's result, and the tangent of what it misses."""
    if x.dtype is torch.float32:
        return x.op("Atan")
    x = x.maximum(-1e30).minimum(1e30)
    rough = x.to(torch.float32).op("Atan").to(x.dtype)
    sine, cosine = rough.op("Sin"), rough.op("Cos")
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    where = x.graph.where
    ratio = where(x.isinf() & y.isinf(), 1, where(x.eq(0) & y.eq(0), 0, abs(y) / abs(x)))
    return with_sign(where(is_negative(x), math.pi - _atan(ratio), _atan(ratio)), is_negative(y))


def _leg(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).op("Sqrt")


def _cosh(x: Tensor) -> Tensor:
    root = exp(abs(x) / 2)
    return root / 2 * root + exp(-abs(x)) / 2


def _sinh(x: Tensor) -> Tensor:
    return x.graph.where(abs(x) < 20, (expm1(x) - expm1(-x)) / 2, with_sign(_cosh(x), x < 0))


def _asinh(x: Tensor) -> Tensor:
    a = abs(x)
    small = log1p(a + a * a / (1 + (1 + a * a).op("Sqrt")))
    return with_sign(x.graph.where(a > 1e9, log(a) + math.log(2), small), x < 0)


def _acosh(x: Tensor) -> Tensor:
    return x.graph.where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + (x - 1).op("Sqrt") * (x + 1).op("Sqrt")))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, where = abs(a).maximum(abs(b)), a.graph.where
    ratio = where(large.eq(0), 0, abs(a).minimum(abs(b)) / large)
    return where(a.isinf() | b.isinf(), math.inf, large * (1 + ratio * ratio).op("Sqrt"))


def _erf_near_zero(x: Tensor) -> Tensor:
    terms = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(13)]
    return x * _polynomial(x * x, terms)


def _erfc_tail(x: Tensor) -> Tensor:
    """From 0.5 up: the trapezoidal rule with a step of 1/2 on erfc's integral over the real line, and its pole."""
    x = x.minimum(30)
    square = x * x
    total = sum((math.exp(-k * k / 4) / (square + k * k / 4) for k in range(1, 13)), 0.5 / square)
    pole = x.graph.where(x < 2 * math.pi, 2 / (1 - exp(x * (4 * math.pi))), 0)
    return x / math.pi * exp(-square) * total + pole


def _erf(x: Tensor) -> Tensor:
    return x.graph.where(abs(x) < 0.5, _erf_near_zero(x), with_sign(1 - _erfc_tail(abs(x)), x < 0))


def _erf_of_any(x: Tensor) -> Tensor:
    # ONNX Runtime 1.23 gives a number for the Erf of a NaN.
    return x.graph.where(x.isnan(), x, x.op("Erf")) if x.dtype is torch.float32 else _erf(x)


@rule("gelu")
def _gelu(g: Graph, out: Any, x: Tensor, approximate: str) -> Any:
    """The factor `x` keeps a NaN, so this can have the plain form that engines recognise."""
    if approximate != "none" or x.dtype is torch.float64:
        return NotImplemented
    x = x.widened()
    return x * ((x / math.sqrt(2)).op("Erf") + 1) * 0.5


def _erfc(x: Tensor) -> Tensor:
    tail, where = _erfc_tail(abs(x)), x.graph.where
    return where(abs(x) < 0.5, 1 - _erf_near_zero(x), where(x < 0, 2 - tail, tail))


def _erfinv(y: Tensor) -> Tensor:
    """Winitzki's approximation, and Halley's method."""
    g, a = y.graph, abs(y)
    logarithm = log1p(-a) + log1p(a)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    start = g.where(a < 0.01, a, ((middle * middle - logarithm / 0.147).op("Sqrt") - middle).op("Sqrt"))

    def step(_: Tensor, x: Tensor) -> list[Tensor]:
        miss = g.where(x < 0.5, _erf_near_zero(x) - a, (1 - a) - _erfc_tail(x))
        change = miss * exp(x * x) * (math.sqrt(math.pi) / 2)
        return [x - change / (1 + x * change)]

    return with_sign(g.where(a.eq(1), math.inf, g.loop(4, [start], step)[0]), y < 0)


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the gamma function's reflection: a positive argument, π times the distance to an integer, and the poles."""
    return x.graph.where(x < 0, 1 - x, x), (x - x.op("Round")) * math.pi, (x <= 0) & x.eq(x.op("Round"))


def _lgamma_near_one(gap: Tensor) -> Tensor:
    """Taylor's series, from Euler's constant and the zeta function. The general way cancels at the two zeros."""
    zetas = {k: sum(n**-k for n in range(1, 1000)) + 999.5 ** (1 - k) / (k - 1) for k in range(2, 15)}
    return gap * _polynomial(gap, [-0.5772156649015329, *((-1) ** k * zeta / k for k, zeta in zetas.items())])


def _lgamma(x: Tensor) -> Tensor:
    (z, angle, pole), where = _reflected(x), x.graph.where
    shift = _SHIFTS[x.dtype]
    far, near = where(z < shift, z + shift, z), z.minimum(shift)
    product = math.prod((near + k for k in range(1, shift)), start=near)
    series = _polynomial((far * far).op("Reciprocal"), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)])
    result = (far - 0.5) * (log(far) - 1) + (math.log(2 * math.pi) - 1) / 2 + series / far
    result = where(z.eq(1) | z.eq(2), 0, result - where(z < shift, log(product), 0))
    if x.dtype is torch.float32:
        result = where(abs(z - 1) < 0.3, _lgamma_near_one(z - 1), result)
        result = where(abs(z - 2) < 0.3, _lgamma_near_one(z - 2) + log1p(z - 2), result)
    return where(
        pole | x.isinf(), math.inf, where(x < 0, math.log(math.pi) - log(abs(angle.op("Sin"))) - result, result)
    )


def _digamma(x: Tensor) -> Tensor:
    (z, angle, pole), where = _reflected(x), x.graph.where
    shift = _SHIFTS[x.dtype]
    far = z + shift
    series = _polynomial((far * far).op("Reciprocal"), [0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))])
    result = log(far) - 0.5 / far - sum(((z + k).op("Reciprocal") for k in range(shift)), series)
    result = where(x < 0, where(pole, math.nan, result - math.pi * angle.op("Cos") / angle.op("Sin")), result)
    return where(x.eq(0), -x.op("Reciprocal"), result)


@rule("polygamma")
def _polygamma(g: Graph, out: Any, order: int, x: Tensor) -> Any:
    x = x.to(wide(out.dtype))
    if order != 1:
        return _digamma(x) if order == 0 else NotImplemented
    (z, angle, _), shift = _reflected(x), _SHIFTS[x.dtype]
    inverse = (z + shift).op("Reciprocal")
    series = inverse * (_polynomial(inverse * inverse, [1, *_BERNOULLI]) + inverse / 2)
    result = sum((((z + k) * (z + k)).op("Reciprocal") for k in range(shift)), series)
    return g.where(x < 0, (math.pi / angle.op("Sin")) ** 2 - result, result)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return a.graph.where(a.isinf() & a.eq(b), a, a.maximum(b) + log1p(exp(-abs(a - b))))


elementwise("exp", 1, exp)
elementwise("log", 1, log)
elementwise("sin", 1, lambda x: x.op("Sin"))
elementwise("cos", 1, lambda x: x.op("Cos"))
elementwise("tanh", 1, lambda x: x.op("Tanh"))
elementwise("exp2", 1, lambda x: 2**x)
# ONNX Runtime's Sigmoid has no correct digits below 1e-7.
elementwise("sigmoid", 1, lambda x: (exp(-x) + 1).op("Reciprocal"))
_precise("log1p", log1p)
_precise("expm1", expm1)
_precise("log2", _log2)
_precise("log10", _log10)
_precise("tan", lambda x: x.op("Sin") / x.op("Cos"), single="Tan")
_precise("atan", _atan, single="Atan")
_precise("asin", lambda x: _atan2(x, _leg(x)), single="Asin")
_precise("acos", lambda x: _atan2(_leg(x), x), single="Acos")
_precise("atan2", _atan2, 2)
_precise("sinh", _sinh)
_precise("cosh", _cosh)
_precise("asinh", _asinh)
_precise("acosh", _acosh)
_precise("atanh", lambda x: (log1p(x) - log1p(-x)) / 2)
_precise("hypot", _hypot, 2)
_precise("logaddexp", logaddexp, 2)
elementwise("erf", 1, _erf_of_any)
_precise("erfc", _erfc)
_precise("erfinv", _erfinv)
_precise("lgamma", _lgamma)
_precise("digamma", _digamma)
