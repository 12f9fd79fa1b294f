"""Twice the digits of a float32 without float64: a number is a float, and a second one for what that has dropped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..graph import Tensor


def exact_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The sum, and what its rounding has dropped. This is Knuth's method."""
    added = (a + b) - a
    return a + b, (a - ((a + b) - added)) + (b - added)


def exact_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The product, and what its rounding has dropped. This is Dekker's method."""

    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        spread = x * (2**12 + 1 if x.dtype is torch.float32 else 2**27 + 1)
        high = spread - (spread - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return a * b, a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


@dataclass(frozen=True)
class Pair:
    """With no `low`, its arithmetic is the plain one."""

    high: Tensor
    low: Tensor | None = None

    @staticmethod
    def of(rough: Tensor, correction: Tensor) -> Pair:
        """A correction that comes from inf, NaN or an overflow is dropped."""
        where = rough.graph.where
        high, low = exact_sum(rough, where(correction.isfinite(), correction, 0))
        return Pair(high, where(low.isfinite(), low, 0))

    @property
    def parts(self) -> list[Tensor]:
        return [self.high] if self.low is None else [self.high, self.low]

    def map(self, function: Callable[..., Tensor], *others: Pair) -> Pair:
        """For what only moves or picks elements."""
        return Pair(*map(function, self.parts, *(other.parts for other in others)))

    def __sub__(self, other: Pair) -> Pair:
        if self.low is None or other.low is None:
            return Pair(self.high - other.high)
        rough, dropped = exact_sum(self.high, -other.high)
        return Pair.of(rough, dropped + (self.low - other.low))

    def __mul__(self, other: Pair) -> Pair:
        if self.low is None or other.low is None:
            return Pair(self.high * other.high)
        rough, dropped = exact_product(self.high, other.high)
        return Pair.of(rough, dropped + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: Pair) -> Pair:
        rough = self.high / other.high
        if self.low is None or other.low is None:
            return Pair(rough)
        product, dropped = exact_product(rough, other.high)
        return Pair.of(rough, (self.high - product - dropped + self.low - rough * other.low) / other.high)
