"""Python numbers that differ from call to call.

A size, and integer arithmetic on sizes, is PyTorch's `SymInt` or `SymBool`. Any other is held in a tensor, which every
format can compute with, in the 64 bits that Python has.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...._ir.primitives import COMPARISONS, INT_LIMIT, MATH, PRIMITIVES
from ...._torch_private.tracing import example_of

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True, eq=False)
class Held:
    """A number in a 0-d tensor of one of `DTYPES`. `example` is None if it depends on data."""

    tensor: torch.Tensor
    example: Any = None
    # If it is a size divided by a positive integer: those two. Rounded, that is a size again.
    quotient: tuple[Any, int] | None = None

    @property
    def stand_in(self) -> Any:
        """A constant of the same type."""
        return next(kind(1) for kind, dtype in DTYPES.items() if dtype is self.tensor.dtype)


def is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt | torch.SymBool)


def hold(number: Any) -> Held:
    if isinstance(number, Held):
        return number
    if isinstance(number, torch.SymBool):
        return Held(hold(torch.sym_ite(number, 1, 0)).tensor != 0, example_of(number))
    dtype = torch.int64 if is_symbolic(number) else DTYPES[type(number)]
    return Held(torch.ops.aten.scalar_tensor(number, dtype=dtype), example_of(number))


def _as(dtype: torch.dtype, first: Callable[[torch.Tensor], torch.Tensor] = lambda t: t) -> Callable[..., Any]:
    return lambda tensor: (first(tensor) if tensor.is_floating_point() else tensor).to(dtype)


def _dividing(name: str) -> Callable[..., Any]:
    """A guard raises for such integers. But it may come later, or this may lie on the side that is not taken."""

    def divide(a: torch.Tensor, b: torch.Tensor) -> Any:
        if not b.is_floating_point():
            b = torch.where((b == 0) | ((b == -1) & (a == -INT_LIMIT)), 1, b)
        return getattr(operator, name)(a, b)

    return divide


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", *COMPARISONS)
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC},
    # The operator itself can't be saved.
    "abs": lambda size: torch.sym_max(size, -size),
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_ON_FLAGS: dict[str, Callable[..., Any]] = {"not": torch.sym_not, "and": operator.and_, "or": operator.or_}
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC},
    **{name: getattr(torch, name) for name in MATH},
    **{name: _dividing(name) for name in ("floordiv", "mod")},
    "truediv": lambda a, b: a.double() / b.double(),
    "pow": lambda a, b: a.double() ** b.double(),
    # As Python has them, with a NaN.
    "min": lambda a, b: torch.where(b < a, b, a),
    "max": lambda a, b: torch.where(b > a, b, a),
    "not": torch.logical_not,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "float": _as(torch.float64),
    "int": _as(torch.int64),
    "floor": _as(torch.int64, torch.floor),
    "ceil": _as(torch.int64, torch.ceil),
    "round": _as(torch.int64, torch.round),
}
NUMBER_PRIMITIVES = frozenset(_ON_TENSORS)


def compute(name: str, args: Sequence[Any]) -> Any:
    """One of `NUMBER_PRIMITIVES`."""
    if not any(isinstance(arg, Held) or is_symbolic(arg) for arg in args):
        return PRIMITIVES[name].run(*args)
    if name in ("and", "or") and any(type(arg) is bool for arg in args):
        flag, other = args if type(args[0]) is bool else args[::-1]
        return other if flag is (name == "and") else flag
    if name in _ON_SIZES and all(type(arg) in (int, torch.SymInt) for arg in args):
        return _ON_SIZES[name](*args)
    if name in _ON_FLAGS and all(type(arg) is torch.SymBool for arg in args):
        return _ON_FLAGS[name](*args)
    if name in ("floor", "ceil") and isinstance(args[0], Held) and args[0].quotient:
        size, divisor = args[0].quotient
        return (size + (divisor - 1 if name == "ceil" else 0)) // divisor
    held, example = [hold(arg) for arg in args], None
    if all(number.example is not None for number in held):
        with contextlib.suppress(ArithmeticError, ValueError):
            example = PRIMITIVES[name].run(*[number.example for number in held])
    return Held(_ON_TENSORS[name](*[number.tensor for number in held]), example, _quotient(name, args))


def _quotient(name: str, args: Sequence[Any]) -> tuple[Any, int] | None:
    first = (args[0], 1) if type(args[0]) is torch.SymInt else getattr(args[0], "quotient", None)
    if first and name == "truediv" and type(args[1]) in (int, float) and 0 < args[1] < 2**31 and args[1] % 1 == 0:
        # A second division would round twice.
        return (first[0], int(args[1])) if first[1] == 1 else None
    return first if name == "float" else None
