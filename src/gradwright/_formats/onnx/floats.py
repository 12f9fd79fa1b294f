"""Python's floats without float64, which many engines lack.

The exported graph holds such a number in a float64 tensor. `Floats` follows how each one is computed. Where one is
narrowed, compared or made an integer, it gives that result in other types, and the float64 nodes are left unused.

Arithmetic moves to float32 only where that adds no more than rounding. A comparison or an integer must come out exactly
as in Python. Whatever can't be had in that way stays in float64.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy
import onnx
import torch

from .multiples import Multiple

if TYPE_CHECKING:
    from .graph import Graph, Tensor

_ROUNDING = {"Floor": numpy.floor, "Ceil": numpy.ceil, "Round": numpy.rint}
# These give a float32 for float32s, with no rounding.
_EXACT: dict[str, Any] = {"Neg": numpy.negative, "Abs": numpy.abs, "Max": numpy.maximum, "Min": numpy.minimum}
_SCALING = {"Mul": numpy.multiply, "Div": numpy.divide, "Reciprocal": numpy.reciprocal, "Sqrt": numpy.sqrt}
_SUMS = {"Add": numpy.add, "Sub": numpy.subtract}
_CURVES = {"Pow": numpy.power, "Exp": numpy.exp, "Log": numpy.log, "Sin": numpy.sin, "Cos": numpy.cos}
_ARITHMETIC: dict[str, Any] = _ROUNDING | _EXACT | _SCALING | _SUMS | _CURVES | {"Tanh": numpy.tanh}
_TESTS = {"Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge}
_TESTS |= {"Equal": operator.eq}
_MIRRORED = {"Less": "Greater", "LessOrEqual": "GreaterOrEqual", "Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
_MOVES = ("Reshape", "Expand", "Unsqueeze", "Squeeze", "Concat", "Identity")
_TINY = torch.finfo(torch.float32).tiny


def rounded(number: float) -> float:
    with numpy.errstate(all="ignore"):
        return float(numpy.float32(number))


def _fits(number: float) -> bool:
    """Whether float32 has `number` to its full precision."""
    return number == 0 or not math.isfinite(number) or _TINY <= abs(rounded(number)) < math.inf


def _towards(number: float, side: float) -> float:
    """The nearest float32 on that side."""
    near = rounded(number)
    is_beyond = near < number if side > 0 else near > number
    return float(numpy.nextafter(numpy.float32(near), numpy.float32(side))) if is_beyond else near


@dataclass(frozen=True)
class _Float:
    """What is known of one float64 value."""

    # Builds it in float32.
    single: Callable[[], Tensor]
    # Whether `single` may differ from it.
    is_rounded: bool = False
    # False for a constant, an attribute or an element as it is.
    is_computed: bool = False
    # Its value, if that is known when the file is written. It may come from these attributes, by their tensors.
    value: float | None = None
    attributes: tuple[tuple[Tensor, float], ...] = ()
    multiple: Multiple | None = None
    never_negative: bool = False
    # It comes from a tensor's values, so it may be of any magnitude.
    is_data: bool = False
    # Adds the guard that `single` is in range, for whatever computes on with it.
    guard: Callable[[], Tensor] | None = None
    # Otherwise it can only be narrowed.
    is_scalar: bool = True

    @property
    def constant(self) -> float | None:
        return None if self.attributes else self.value


class Floats:
    """Of one graph."""

    def __init__(self, g: Graph) -> None:
        self._g = g
        self._known: dict[str, _Float] = {}
        self._sizes: dict[str, bool] = {}
        # In a body: gives a number that float32 would get wrong from its attributes, unless those have been edited.
        self.as_shipped: Callable[[Sequence[tuple[Tensor, float]], float, Tensor, bool], Tensor] | None = None

    def note_attribute(self, double: Tensor, single: Tensor, value: float) -> None:
        self._known[double.name] = _Float(lambda: single, True, value=value, attributes=((single, value),))

    def note_scalar(self, double: Tensor, source: Tensor) -> None:
        """`double` is `source`, which has another dtype and no dimensions."""
        single = functools.partial(source.to, torch.float32)
        if source.dtype.is_floating_point:
            self._known[double.name] = _Float(single, is_data=True)
        elif source.name in self._sizes:
            self._known[double.name] = _Float(
                single, multiple=Multiple(source), never_negative=self._sizes[source.name]
            )
        elif source.integer is None:
            self._known[double.name] = _Float(single, is_rounded=True, is_data=True)

    def note_size(self, size: Tensor, never_negative: bool) -> None:
        """`size` is an integer that comes from shapes, and so is far from the limits of its type."""
        self._sizes[size.name] = never_negative or self._sizes.get(size.name, False)

    def _constant(self, number: float) -> _Float:
        single = functools.partial(self._g.value, number, torch.float32)
        return _Float(single, rounded(number) != number, value=number, never_negative=number >= 0)

    def _narrowed(self, number: _Float, adjust: Callable[[float], float] = rounded, twin: Any = None) -> Tensor:
        """`adjust` of a known value, and otherwise `single`. `twin` replaces that for edited attributes."""
        if number.value is None:
            return number.single()
        if not number.attributes:
            return self._g.value(adjust(number.value), torch.float32)
        if adjust is rounded and not number.is_computed:
            return number.single()
        assert self.as_shipped is not None
        edited = number.single() if twin is None else self._g.value(twin, torch.float32)
        return self.as_shipped(number.attributes, adjust(number.value), edited, _differs(number))

    def _operand(self, number: _Float) -> Tensor:
        if number.guard is not None:
            number.guard()
        return self._narrowed(number)

    def _once(self, key: Any, build: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def cached() -> Tensor:
            if key not in self._g.scope.made:
                self._g.scope.made[key] = build()
            return self._g.scope.made[key]

        return cached

    def note(self, result: Tensor, name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
        """`result` is a float64 that the operator `name` has just been added for."""
        found = None
        doubles = [x for x in inputs if x is not None and x.dtype is torch.float64]
        operands = [self._known[x.name] for x in doubles if x.name in self._known]
        if name == "Constant":
            array = onnx.numpy_helper.to_array(attributes["value"])
            found = _Float(functools.partial(self._g.value, array, torch.float32), is_scalar=False)
            found = found if array.ndim else self._constant(float(array))
        elif name == "Cast" and inputs[0].fake is not None and inputs[0].rank == 0:
            self.note_scalar(result, inputs[0])
        elif len(operands) < len(doubles) or not operands:
            return
        elif name in ("Reshape", "Expand") and inputs[1].name == self._g.ints([]).name and operands[0].is_scalar:
            found = operands[0]
        elif name in (*_MOVES, "Where"):
            found = self._moved(name, inputs, attributes, operands)
        elif name in _ARITHMETIC and all(each.is_scalar for each in operands):
            known = all(each.value is not None for each in operands)
            found = self._folded(name, operands) if known else self._computed(result, name, operands)
        if found is not None:
            self._known[result.name] = replace(found, single=self._once(("single", result.name), found.single))

    def _moved(self, name: str, inputs: Sequence[Any], attributes: dict[str, Any], operands: list[_Float]) -> _Float:
        is_scalar = name == "Where" and all(each.is_scalar for each in operands)

        def single() -> Tensor:
            narrow = self._operand if is_scalar else self._narrowed
            given = [narrow(self._known[x.name]) if x.dtype is torch.float64 else x for x in inputs]
            return self._g.op(name, *given, dtype=torch.float32, **attributes)

        is_rounded = any(each.is_rounded or each.multiple for each in operands)
        # A condition with dimensions would make this a tensor of the user's own.
        is_scalar &= inputs[0].fake is None or inputs[0].rank == 0
        is_scalar &= all(each.value is None or _fits(each.value) for each in operands)
        positive, is_data = all(each.never_negative for each in operands), any(each.is_data for each in operands)
        return _Float(single, is_rounded, is_rounded, never_negative=positive, is_data=is_data, is_scalar=is_scalar)

    def _folded(self, name: str, operands: list[_Float]) -> _Float:
        with numpy.errstate(all="ignore"):
            value = float(_ARITHMETIC[name](*(numpy.float64(each.value) for each in operands)))
        attributes = {x.name: (x, number) for each in operands for x, number in each.attributes}
        if not attributes:
            return self._constant(value)
        is_rounded = name in _CURVES or name == "Tanh" or rounded(value) != value or any(map(_differs, operands))

        def single() -> Tensor:
            return self._g.op(name, *(each.single() for each in operands))

        return _Float(single, is_rounded, True, value, tuple(attributes.values()))

    def _computed(self, result: Tensor, name: str, operands: list[_Float]) -> _Float | None:
        g, first, last = self._g, operands[0], operands[-1]
        if not all(each.value is None or _fits(each.value) for each in operands):
            return None
        multiple = Multiple.of(name, [each.multiple or each.constant for each in operands])
        if multiple is not None and multiple.is_exact:
            return _Float(multiple.single, multiple=multiple, never_negative=_stays_positive(name, operands))
        # What is known is rounded once, and at a place of our choosing.
        is_inexact = [each.is_rounded or bool(each.attributes) for each in operands]
        is_computed = any(flag and each.value is None for flag, each in zip(is_inexact, operands, strict=True))
        is_small_power = name == "Pow" and last.constant is not None and abs(last.constant) <= 4
        if name in _SUMS:
            is_harmless = not (is_computed or (first.multiple and last.multiple)) or _stays_positive(name, operands)
        else:
            is_harmless = name in _EXACT or name in _SCALING or is_small_power or not any(is_inexact)
        if not is_harmless or (name in _ROUNDING and not first.is_data):
            return None

        def single() -> Tensor:
            total = g.op(name, *map(self._operand, operands))
            for sign, each in zip((1, 1 if name == "Add" else -1), operands, strict=False):
                if name in _SUMS and each.value is not None and (each.is_rounded or each.attributes):
                    # Where the two nearly cancel, the part that float32 has dropped is the result.
                    total += self._narrowed(each, functools.partial(_dropped, sign), 0)
            return total

        def guard() -> Tensor:
            size = abs(self._known[result.name].single())
            given = [self._narrowed(each) for each in operands]
            holds = functools.reduce(operator.or_, [x.eq(0) | ~x.isfinite() for x in given], size.isnan())
            holds |= (size < math.inf) & (size >= (0 if name in _SUMS else _TINY))
            g.assume(holds, "the Python floats that are computed from tensors stay within the range of float32")
            return holds

        is_data = any(each.is_data for each in operands)
        may_leave_range = name in ("Exp", "Pow", "Mul", "Div", "Reciprocal", *_SUMS)
        may_leave_range &= is_data or (name in _CURVES and not is_small_power)
        is_rounded = any(is_inexact) or not (name in _EXACT or name in _ROUNDING) or not is_data
        return _Float(
            single,
            is_rounded or any(each.multiple for each in operands),
            True,
            multiple=multiple,
            never_negative=_stays_positive(name, operands),
            is_data=is_data or may_leave_range,
            guard=self._once(("guard", result.name), guard) if may_leave_range else None,
        )

    def instead_of(self, name: str, inputs: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
        """The result of an operator that turns float64 into `dtype`, if it can be had without float64."""
        if not inputs or not all(x is not None and x.name in self._known for x in inputs):
            return None
        operands = [self._known[x.name] for x in inputs]
        if name == "Cast" and dtype.is_floating_point:
            return self._narrowed(operands[0]).to(dtype)
        if not all(each.is_scalar for each in operands):
            return None
        if name == "Cast" and dtype is torch.bool:
            is_zero = self._compared("Equal", operands[0], self._constant(0.0))
            return None if is_zero is None else ~is_zero
        if name == "Cast":
            return self._integer(operands[0], dtype)
        if name in ("IsNaN", "IsInf") and (operands[0].value is None or _fits(operands[0].value)):
            return self._operand(operands[0]).op(name, dtype=torch.bool)
        return self._compared(name, *operands) if name in _TESTS else None

    def in_two_parts(self, double: Tensor) -> tuple[Tensor, Tensor]:
        """A float64 as a float32, and what that drops."""
        single, number = double.to(torch.float32), self._known.get(double.name)
        if number is None:
            return single, (double - single).to(torch.float32)
        if number.value is None:
            return single, self._g.value(0, torch.float32)
        return single, self._narrowed(number, functools.partial(_dropped, 1), 0)

    def _integer(self, number: _Float, dtype: torch.dtype) -> Tensor | None:
        if number.multiple is not None:
            whole = number.multiple.truncated()
            if whole is not None:
                self.note_size(whole, number.never_negative)
            return None if whole is None else whole.to(dtype)
        if number.value is None:
            return None if number.is_rounded else self._operand(number).to(dtype)
        return self._narrowed(number, math.trunc).to(dtype) if abs(number.value) < 2**24 else None

    def _compared(self, name: str, left: _Float, right: _Float) -> Tensor | None:
        g = self._g
        if left.value is not None and right.value is not None:
            answer = _TESTS[name](left.value, right.value)
            attributes = tuple({x.name: (x, v) for each in (left, right) for x, v in each.attributes}.values())
            if not attributes:
                return g.value(answer, torch.bool)
            is_wrong = answer != _TESTS[name](rounded(left.value), rounded(right.value))
            is_wrong |= any(each.is_computed and each.is_rounded for each in (left, right))

            def edited() -> Tensor:
                return g.op(name, left.single(), right.single(), dtype=torch.bool).to(torch.float32)

            return self._narrowed(_Float(edited, is_wrong, True, float(answer), attributes)) > 0
        if left.value is not None:
            return self._compared(_MIRRORED.get(name, name), right, left)
        if left.multiple is not None and left.multiple.is_exact:
            if right.constant is not None and math.isfinite(right.constant):
                return left.multiple.compared(name, Fraction(right.constant))
            return None
        if right.value is None:
            if left.is_rounded or right.is_rounded or right.multiple:
                return None
            return g.op(name, self._operand(left), self._operand(right), dtype=torch.bool)
        # Rounding keeps a sign. The other bounds are those of the guards that a number is finite, or fits an integer.
        if left.is_rounded and right.constant not in (0, math.inf, 2**63):
            return None
        x = self._operand(left)
        if name == "Equal":
            return x.eq(self._narrowed(right, lambda number: number if rounded(number) == number else math.nan))
        side = math.inf if name in ("Less", "GreaterOrEqual") else -math.inf
        return g.op(name, x, self._narrowed(right, lambda number: _towards(number, side)), dtype=torch.bool)


def _differs(number: _Float) -> bool:
    """Whether `single` of a known number is not its value."""
    assert number.value is not None
    return number.is_rounded if number.is_computed else rounded(number.value) != number.value


def _dropped(sign: int, number: float) -> float:
    return sign * (number - rounded(number)) if math.isfinite(number) else 0.0


def _stays_positive(name: str, operands: Sequence[_Float]) -> bool:
    keeps_sign = name in ("Add", "Max", "Min", "Pow", *_SCALING, *_ROUNDING)
    return name in ("Abs", "Sqrt", "Exp") or (keeps_sign and all(each.never_negative for each in operands))
