"""The derivative of each operator, as a plain torch function.

A rule takes `grad`, `result` and the operator's arguments by their names in its schema. It returns a gradient for each
argument that has one, which the caller then sums to the argument's shape. The order of the operations matters: it
decides where inf becomes NaN. Releases of PyTorch differ at some kinks, so an operator may have several rules, and
`choice.py` takes the first that agrees with the installed autograd.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..typed.builder import Untyped
from ..typed.operators import reduced_axes

T = Any
Grads = dict[str, T]
RULES: dict[str, list[Callable[..., Grads]]] = {}


def rule(names: str) -> Callable[[Callable[..., Grads]], Callable[..., Grads]]:
    def enter(function: Callable[..., Grads]) -> Callable[..., Grads]:
        for name in names.split():
            RULES.setdefault(name, []).append(function)
        return function

    return enter


def _constant(number: Any) -> float:
    if not isinstance(number, int | float):
        raise Untyped("the derivative depends on a number that may change")
    return number


def _is_number(arg: Any) -> bool:
    return arg is None or isinstance(arg, int | float) or getattr(arg, "dtype", None) is None


def _times(grad: T, factor: Any) -> T:
    return grad if isinstance(factor, int | float) and factor == 1 else grad * factor


def _only(mask: T, grad: T) -> T:
    return torch.where(mask, grad, 0.0)


def _unless(mask: T, grad: T) -> T:
    return torch.where(mask, 0.0, grad)


# Functions of one tensor: the gradient of `x`, from that of `y`.
_UNARY: dict[str, Callable[[T, T, T], T]] = {
    "alias clone contiguous expand frac to": lambda grad, x, y: grad,
    "ceil floor round sgn sign trunc": lambda grad, x, y: torch.zeros_like(grad),
    "neg negative": lambda grad, x, y: -grad,
    "abs absolute": lambda grad, x, y: grad * x.sgn(),
    "square": lambda grad, x, y: grad * (2 * x),
    "reciprocal": lambda grad, x, y: -grad * (y * y),
    "sqrt": lambda grad, x, y: grad / (2 * y),
    "rsqrt": lambda grad, x, y: -0.5 * grad * y.pow(3),
    "exp": lambda grad, x, y: grad * y,
    "exp2": lambda grad, x, y: grad * y * math.log(2),
    "expm1": lambda grad, x, y: grad * (y + 1),
    "log": lambda grad, x, y: grad / x,
    "log2": lambda grad, x, y: grad / (x * math.log(2)),
    "log10": lambda grad, x, y: grad / (x * math.log(10)),
    "log1p": lambda grad, x, y: grad / (x + 1),
    "sin": lambda grad, x, y: grad * x.cos(),
    "cos": lambda grad, x, y: grad * -x.sin(),
    "tan": lambda grad, x, y: grad * (1 + y * y),
    "asin arcsin": lambda grad, x, y: grad * (1 - x * x).rsqrt(),
    "acos arccos": lambda grad, x, y: grad * -(1 - x * x).rsqrt(),
    "atan arctan": lambda grad, x, y: grad / (x * x + 1),
    "tanh": lambda grad, x, y: grad * (1 - y * y),
    "erf": lambda grad, x, y: 2 / math.sqrt(math.pi) * (-(x * x)).exp() * grad,
    "erfc": lambda grad, x, y: -2 / math.sqrt(math.pi) * (-(x * x)).exp() * grad,
    "sigmoid special_expit": lambda grad, x, y: grad * (1 - y) * y,
    "relu": lambda grad, x, y: _unless(y <= 0, grad),
    "view reshape": lambda grad, x, y: grad.reshape(x.shape),
}


def _of_one(derivative: Callable[[T, T, T], T]) -> Callable[..., Grads]:
    return lambda grad, self, result, **others: {"self": derivative(grad, self, result)}


for _names, _derivative in _UNARY.items():
    rule(_names)(_of_one(_derivative))


@rule("add")
def _add(grad: T, alpha: Any, **others: Any) -> Grads:
    return {"self": grad, "other": _times(grad, alpha)}


@rule("sub subtract")
def _sub(grad: T, alpha: Any, **others: Any) -> Grads:
    return {"self": grad, "other": _times(-grad, alpha)}


@rule("rsub")
def _rsub(grad: T, alpha: Any, **others: Any) -> Grads:
    return {"self": _times(-grad, alpha), "other": grad}


@rule("mul multiply")
def _mul(grad: T, self: T, other: T, **others: Any) -> Grads:
    return {"self": grad * other, "other": grad * self}


@rule("div divide true_divide")
def _div(grad: T, self: T, other: T, rounding_mode: Any = None, **others: Any) -> Grads:
    if rounding_mode is not None:
        return {"self": torch.zeros_like(grad), "other": torch.zeros_like(grad)}
    return {"self": grad / other, "other": -grad * (self / other / other)}


@rule("pow")
def _pow(grad: T, self: T, exponent: T, result: T) -> Grads:
    if _is_number(self):
        return {"exponent": grad * (result * math.log(_constant(self)))} if _constant(self) > 0 else {}
    if _is_number(exponent):
        power = _constant(exponent)
        return {"self": grad * (power * self.pow(power - 1)) if power else torch.zeros_like(grad)}
    return {
        "self": _unless(exponent.eq(0), grad * (exponent * self.pow(exponent - 1))),
        "exponent": grad * _unless(self.eq(0) & (exponent >= 0), result * self.log()),
    }


@rule("silu")
def _silu(grad: T, self: T, **others: Any) -> Grads:
    gate = self.sigmoid()
    return {"self": grad * gate * (1 + self * (1 - gate))}


@rule("softplus")
def _softplus(grad: T, self: T, beta: Any, threshold: Any, **others: Any) -> Grads:
    grown = (self * beta).exp()
    return {"self": torch.where(self * beta > threshold, grad, grad * grown / (grown + 1))}


@rule("leaky_relu")
def _leaky_relu(grad: T, self: T, negative_slope: Any, **others: Any) -> Grads:
    return {"self": torch.where(self > 0, grad, grad * negative_slope)}


@rule("hardtanh")
def _hardtanh(grad: T, self: T, min_val: Any, max_val: Any, **others: Any) -> Grads:
    return {"self": _only((self > min_val) & (self < max_val), grad)}


@rule("clamp clip clamp_min clamp_max")
def _clamp(grad: T, self: T, min: T = None, max: T = None, **others: Any) -> Grads:
    """At a bound, all of the gradient goes to the tensor."""
    if min is None or max is None:
        inside, outside = (self <= max, self > max) if min is None else (self >= min, self < min)
        return {"self": _only(inside, grad), "max" if min is None else "min": _only(outside, grad)}
    found = {"self": _only((self >= min) & (self <= max), grad)}
    if not _is_number(min):
        found["min"] = _only((self < min) & (min < max), grad)
        found["max"] = _only((self > max) | (max < min), grad)
    return found


@rule("clamp clip clamp_min clamp_max")
def _clamp_strictly(grad: T, self: T, min: T = None, max: T = None, **others: Any) -> Grads:
    """At a bound that is a number, the tensor gets none."""
    inside = self < max if min is None else self > min if max is None else (self > min) & (self < max)
    return {"self": _only(inside, grad)}


def _larger(grad: T, first: T, second: T) -> tuple[T, T]:
    shared = torch.where(first.eq(second), grad / 2, grad)
    return _unless(first < second, shared), _unless(first > second, shared)


def _spread(grad: T, self: T, named: dict[str, Any]) -> T:
    """The gradient of a reduction, or its result, with the reduced dimensions kept."""
    axes = reduced_axes(named, len(self.shape))
    return grad.reshape([1 if axis in axes else size for axis, size in enumerate(self.shape)]) if grad.shape else grad


@rule("maximum max")
def _max(grad: T, self: T, result: T, other: T = None) -> Grads:
    if other is None:
        return _extreme_of_all(grad, self, result)
    return dict(zip(("self", "other"), _larger(grad, self, other), strict=True))


@rule("minimum min")
def _min(grad: T, self: T, result: T, other: T = None) -> Grads:
    if other is None:
        return _extreme_of_all(grad, self, result)
    return dict(zip(("other", "self"), _larger(grad, self, other), strict=True))


def _extreme_of_all(grad: T, self: T, result: T) -> Grads:
    def chosen() -> T:
        return self.eq(result) | (self.isnan() & result.isnan())

    # Made twice, since a kernel computes it sooner than it stores it.
    return {"self": _only(chosen(), grad / chosen().to(grad.dtype).sum())}


@rule("amax amin")
def _extreme(grad: T, self: T, result: T, **named: Any) -> Grads:
    chosen = self.eq(_spread(result, self, named)).to(grad.dtype)
    return {"self": _spread(grad, self, named) / chosen.sum(reduced_axes(named, len(self.shape)), True) * chosen}


@rule("sum")
def _sum(grad: T, self: T, **named: Any) -> Grads:
    return {"self": _spread(grad, self, named).expand(self.shape)}


@rule("mean")
def _mean(grad: T, self: T, **named: Any) -> Grads:
    count = math.prod(self.shape[axis] for axis in reduced_axes(named, len(self.shape)))
    return {"self": (_spread(grad, self, named) / count).expand(self.shape)}


@rule("where")
def _where(grad: T, condition: T, **others: Any) -> Grads:
    return {"self": _only(condition, grad), "other": _unless(condition, grad)}


@rule("masked_fill")
def _masked_fill(grad: T, mask: T, **others: Any) -> Grads:
    return {"self": _unless(mask, grad), "value": _only(mask, grad)}


@rule("permute")
def _permute(grad: T, dims: tuple[int, ...], **others: Any) -> Grads:
    return {"self": grad.permute(sorted(range(len(dims)), key=dims.__getitem__))}


@rule("linear")
def _linear(grad: T, input: T, weight: T, **others: Any) -> Grads:
    count = math.prod(input.shape[:-1])
    rows = grad.reshape([count, weight.shape[0]])
    return {
        "input": (rows @ weight).reshape(input.shape),
        "weight": rows.t() @ input.reshape([count, weight.shape[1]]),
        "bias": grad,
    }
