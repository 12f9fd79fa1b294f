"""Python floats that are a size times a constant. Integer arithmetic rounds and compares those exactly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .graph import Tensor

# With fractions of numbers up to this, and sizes up to 2**36, no product leaves the 53 bits of a float64.
_LARGEST = 2**16


def _is_short(number: Fraction) -> bool:
    return abs(number.numerator) <= _LARGEST and number.denominator <= _LARGEST


def _floor(numerator: Tensor, denominator: int) -> Tensor:
    if denominator == 1:
        return numerator
    return (numerator - numerator.op("Mod", _like(numerator, denominator))) / denominator


def _like(x: Tensor, numbers: int | list[int]) -> Tensor:
    return x.graph.value(numbers, torch.int64)


@dataclass(frozen=True)
class Multiple:
    """The float64 that is nearest to `whole * scale + offset`."""

    whole: Tensor
    scale: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)

    @property
    def is_exact(self) -> bool:
        """Whether float64 holds it with no rounding."""
        return all(_is_short(part) and part.denominator.bit_count() == 1 for part in (self.scale, self.offset))

    @staticmethod
    def of(name: str, operands: Sequence[Multiple | float | None]) -> Multiple | None:
        """The result of an ONNX operator on these and on constants, if that is one too."""
        first, last = operands[0], operands[-1]
        if name in ("Add", "Mul") and isinstance(last, Multiple):
            first, last = last, first
        if not isinstance(first, Multiple):
            return None
        if name == "Abs" and not first.offset:
            return Multiple(abs(first.whole), abs(first.scale))
        if name in ("Floor", "Ceil"):
            whole = first.floor() if name == "Floor" else first.ceil()
            return None if whole is None else Multiple(whole)
        if not first.is_exact or not isinstance(last, float) or not math.isfinite(last):
            return None
        number = Fraction(last)
        if name in ("Add", "Sub"):
            return Multiple(first.whole, first.scale, first.offset + (number if name == "Add" else -number))
        if name not in ("Mul", "Div") or number == 0:
            return None
        factor = number if name == "Mul" else 1 / number
        return Multiple(first.whole, first.scale * factor, first.offset * factor)

    def _as_fraction(self) -> tuple[Tensor, int]:
        denominator = math.lcm(self.scale.denominator, self.offset.denominator)
        scale, offset = int(self.scale * denominator), int(self.offset * denominator)
        product = self.whole if scale == 1 else self.whole * scale
        return product + offset if offset else product, denominator

    def single(self) -> Tensor:
        """In float32. It must be exact."""
        numerator, denominator = self._as_fraction()
        return numerator.to(torch.float32) if denominator == 1 else numerator.to(torch.float32) / denominator

    def floor(self) -> Tensor | None:
        if _is_short(self.scale) and _is_short(self.offset):
            return _floor(*self._as_fraction())
        # The scale is the float64 of a decimal such as 0.7. The two part only where the decimal gives an integer.
        decimal = self.scale.limit_denominator(_LARGEST)
        error = self.scale / decimal - 1 if decimal else Fraction(1)
        if self.offset or not _is_short(decimal) or abs(error) > Fraction(1, 2**52):
            return None
        numerator, denominator = Multiple(self.whole, decimal)._as_fraction()
        result, size = _floor(numerator, denominator), abs(_floor(numerator, denominator))
        is_whole = (result * denominator).eq(numerator)
        # Between two powers of two, rounding takes the product back to the integer up to some limit. The floats just
        # below a power of two lie closer together than those just above it.
        powers, shift = [Fraction(2) ** n for n in range(-1, 52)], int(error > 0)
        starts = [max(math.floor(power / 2**53 / abs(error)), int(power) - shift) for power in powers]
        is_apart = (size > _like(size, starts)) & (size <= _like(size, [int(2 * power) - shift for power in powers]))
        is_below = result > 0 if error < 0 else result < 0
        return result - (is_whole & is_below & is_apart.any())

    def ceil(self) -> Tensor | None:
        below = Multiple(self.whole, -self.scale, -self.offset).floor()
        return None if below is None else -below

    def truncated(self) -> Tensor | None:
        below, above = self.floor(), self.ceil()
        if below is None or above is None or self.scale.denominator == self.offset.denominator == 1:
            return below
        return below.graph.where(below < 0, above, below)

    def compared(self, name: str, bound: Fraction) -> Tensor:
        """By an ONNX operator. It must be exact."""
        numerator, denominator = self._as_fraction()
        bound = min(max(bound * denominator, Fraction(-(2**62))), Fraction(2**62))
        if name == "Equal" and bound.denominator != 1:
            return numerator.graph.value(False, torch.bool)
        nearest = math.ceil(bound) if name in ("Less", "GreaterOrEqual") else math.floor(bound)
        return numerator.op(name, _like(numerator, nearest), dtype=torch.bool)
