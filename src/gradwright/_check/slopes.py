"""Numerical derivatives along a direction, with a measured error for each output element."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .mapping import noise
from .pair import Pair, typical

# The ratio of the outer step to the inner. It is irrational, so that rounding can't look like a straight line.
_OUTER = math.sqrt(3)
_RUNG = 4.0
LARGEST_STEP = 0.3


@dataclass(frozen=True)
class Slope:
    direction: Tensor
    step: float
    value: Tensor
    error: Tensor
    # What rounding alone accounts for.
    floor: Tensor

    @functools.cached_property
    def size(self) -> float:
        """Typical of the slopes that stand out from their errors."""
        return typical(self.value * (self.error < 0.05 * self.value.abs()))

    @functools.cached_property
    def trusted(self) -> Tensor:
        """False at a kink or a jump, and outside the domain."""
        if not self.size:
            return self.error <= 100 * self.floor
        sizes = self.value.abs()
        small = self.error <= 0.05 * sizes.clamp(min=self.size)
        usual = 30 * typical(self.error * small)
        return small & (self.error <= (1e-4 * sizes).clamp(min=usual))

    @functools.cached_property
    def lost(self) -> float:
        return 1 - int(self.trusted.sum()) / len(self.value)

    @functools.cached_property
    def doubt(self) -> float:
        """The relative error, made worse by each element that can't be used."""
        total = float((self.value.abs() * self.trusted).sum())
        if not self.size or not total:
            return math.inf
        return float(self.error.where(self.trusted, 0).sum()) / total / (1 - self.lost) ** 2


class Point:
    """A point at which slopes are measured."""

    def __init__(self, pair: Pair, x: Tensor) -> None:
        self.pair, self.x, self.y = pair, x, pair.value(x)
        self.scale = typical(x) or 1.0
        self.magnitude = self.y.abs().clamp(min=typical(self.y))

    def direction(self, seed: int, *, relative: bool = False) -> Tensor:
        """A relative direction moves each element in proportion, which keeps a tiny positive one positive."""
        sizes = self.x.abs().nan_to_num(0.0, 0.0)
        return noise(self.x, seed) * (sizes if relative else sizes.clamp(min=self.scale)) * self.x.isfinite()

    def slope(self, direction: Tensor, step: float) -> Slope:
        """From five points. Their odd part gives the slope and its error; their even part shows a kink."""
        ahead, behind, far_ahead, far_behind = (
            self.pair.value(self.x.add(direction, alpha=distance * step)) - self.y
            for distance in (1, -1, _OUTER, -_OUTER)
        )
        inner = (ahead - behind).div_(2 * step)
        change = inner - (far_ahead - far_behind).div_(2 * _OUTER * step)
        bend = ahead.add_(behind).sub_(far_ahead.add_(far_behind), alpha=_OUTER**-2).div_(step)
        floor = self.magnitude * (self.pair.eps / 2 / step)
        value = inner.add_(change, alpha=1 / (_OUTER**2 - 1))
        error = change.abs_().add_(bend.abs_()).add_(floor).nan_to_num_(math.inf, math.inf)
        return Slope(direction, step, value.nan_to_num_(0.0, 0.0, 0.0), error, floor.nan_to_num_(0.0, 0.0))

    def best_slope(self, direction: Tensor) -> Slope:
        """Walks to the step with the least error: up past rounding noise, or else down past curvature and kinks."""
        eps = self.pair.eps
        enough = max(1e-7, 300 * eps) if eps < 1e-6 else 0.0
        # A function of large numbers may still vary on the scale of 1, and one of small numbers only on that scale.
        smallest, largest = 30 * self.pair.input_eps, LARGEST_STEP / min(self.scale, 1)
        start = min(max(eps ** (1 / 3) / max(self.scale, 1), 100 * smallest), eps ** (1 / 3))
        best = first = quietest = self.slope(direction, start)
        for factor in (_RUNG, 1 / _RUNG):
            step = start * factor
            # Downwards, a forward that rounds inside freezes, and shows a clean slope that is not its own.
            if factor < 1 and best is not first and best.doubt < 1e-2:
                break
            while best.doubt > enough and min(smallest, start / _RUNG) <= step <= largest:
                slope = self.slope(direction, step)
                if slope.doubt < best.doubt:
                    best = slope
                elif best.doubt < 1e-2 and slope.doubt > 2 * best.doubt:
                    break
                if start < step <= LARGEST_STEP and slope.lost <= quietest.lost:
                    quietest = slope
                # Inputs of 1e-30 are far from any step that registers.
                step *= factor**4 if slope.doubt == math.inf and step > 1 and step * factor**4 < largest else factor
        return best if best.doubt < math.inf else quietest

    def moved(self, seed: int, *, signed: bool = True) -> Tensor:
        """A small move, off ties and kinks. It keeps each sign, and can keep zeros from going negative."""
        shift = 0.01 * noise(self.x, seed)
        return torch.where(self.x == 0, (shift if signed else shift.abs()) * self.scale, self.x * shift).nan_to_num(
            0, 0, 0
        )
