"""Whether a backward is the derivative of its forward, by random projections.

A numerical slope `J v` is measured first, and the weights `u` on the outputs are chosen afterwards, to leave out the
elements that sit on a kink. Then `u . J v` must equal `backward(u) . v`, whatever the size of the Jacobian.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .mapping import noise
from .pair import Pair, length, typical
from .slopes import Point, Slope

# Ten times finer than the 0.1% that we promise to find, and far above constants written with seven digits.
TOLERANCE = 1e-4
# A comparison that would miss an error of this size says nothing.
_USELESS = 0.25

# Maps a direction to one that keeps a constraint on the input.
Restriction = Callable[[Tensor], Tensor]


def unrestricted(direction: Tensor) -> Tensor:
    return direction


@dataclass(frozen=True)
class Projection:
    site: Point
    slope: Slope
    weights: Tensor
    gradient: Tensor
    # With weights that follow the signs of the slope, errors add up instead of cancelling.
    aligned: bool = False

    @property
    def numerical(self) -> float:
        return float(self.weights @ self.slope.value)

    @property
    def analytic(self) -> float:
        return float(self.gradient @ self.slope.direction)

    @property
    def residual(self) -> float:
        return self.analytic - self.numerical

    @property
    def noise(self) -> float:
        errors = (self.slope.error * self.weights.abs()).nan_to_num(0.0, math.inf)
        return max(5 * length(errors), 1.5 * float(errors.sum()) * self.aligned)

    @property
    def scale(self) -> float:
        terms = length(self.weights * self.slope.value), length(self.gradient * self.slope.direction)
        return max(abs(self.numerical), *terms)

    def along(self, direction: Tensor, step: float | None = None) -> "Projection":
        slope = self.site.slope(direction, step or self.slope.step)
        return Projection(self.site, slope, self.weights, self.gradient, self.aligned)


@dataclass(frozen=True)
class Verdict:
    """The result of a comparison.

    With a `witness`, backward is wrong. Without, it is right to the relative `precision`; inf is undecided.
    """

    precision: float = math.inf
    witness: Projection | None = None
    # The share of the output or input elements that could not be used.
    lost: float = 1.0
    # Whether the slope and the gradient were both zero, which verifies nothing.
    only_zeros: bool = False

    @property
    def agrees(self) -> bool:
        return self.witness is None and self.precision < _USELESS and self.lost < 1


def culprit(terms: Tensor, residual: float, measure: Callable[[Tensor], float]) -> Tensor:
    """`terms` with one element left: the one that does most of the disagreeing. `measure` is linear in them."""

    def part(start: int, stop: int) -> Tensor:
        piece = torch.zeros_like(terms)
        piece[start:stop] = terms[start:stop]
        return piece

    low, high = 0, len(terms)
    while high - low > 1:
        middle = (low + high) // 2
        if not terms[low:middle].any() or not terms[middle:high].any():
            low, high = (low, middle) if terms[low:middle].any() else (middle, high)
        elif abs(left := measure(part(low, middle))) >= abs(residual - left):
            high, residual = middle, left
        else:
            low, residual = middle, residual - left
    return part(low, high)


def narrowed(found: Projection, restrict: Restriction) -> Projection:
    """The same disagreement, along one input element."""
    single = culprit(found.slope.direction, found.residual, lambda piece: found.along(restrict(piece)).residual)
    return found.along(restrict(single))


class Comparison:
    """Compares one gradient with the numerical slope. `quick` looks for gross errors only, with one projection."""

    def __init__(
        self,
        pair: Pair,
        tolerance: float = TOLERANCE,
        restrict: Restriction = unrestricted,
        quick: bool = False,
    ) -> None:
        self._pair, self._restrict, self._quick = pair, restrict, quick
        self._tolerance = max(tolerance, 4 * pair.eps)

    def verdict(self) -> Verdict:
        best, zeros = Verdict(), 0
        for number, (site, relative) in enumerate(self._sites()):
            verdict = self._at(site, relative, 10 * number)
            if verdict.witness is not None:
                if (witness := self._standing(verdict.witness, relative)) is not None:
                    return Verdict(witness=witness)
            elif verdict.agrees:
                best = Verdict(min(best.precision, verdict.precision), None, min(best.lost, verdict.lost))
                if verdict.lost < 0.01 and verdict.precision < 10 * self._tolerance:
                    break
            # At a stationary point, the next site has a slope. If it has none either, forward is flat.
            elif verdict.only_zeros and (zeros := zeros + 1) == 2:
                break
        return best if best.agrees else Verdict(only_zeros=zeros > 0)

    def _sites(self) -> Iterator[tuple[Point, bool]]:
        example = Point(self._pair, self._pair.x)
        yield example, False
        yield Point(self._pair, example.x + self._restrict(example.moved(1))), False
        yield example, True
        yield Point(self._pair, example.x + self._restrict(example.moved(2, signed=False))), True

    def _standing(self, witness: Projection, relative: bool) -> Projection | None:
        """A witness that no tie explains.

        At a tie the slope can look clean along a random direction, as a median's does. But then the disagreement is
        gone nearby, and along a single element there is a kink.
        """

        def is_sharp(found: Projection) -> bool:
            kinked = (~found.slope.trusted & found.site.y.isfinite()).any()
            return not kinked and abs(found.residual) > 100 * found.noise + self._tolerance * found.scale

        if int((witness.slope.direction != 0).sum()) == 1 and is_sharp(witness):
            return witness
        site = Point(self._pair, witness.site.x + self._restrict(witness.site.moved(3)))
        nearby = self._at(site, relative, 50).witness
        if nearby is not None:
            return nearby if witness.slope.lost > 0.01 else witness
        return witness if is_sharp(narrowed(witness, self._restrict)) else None

    def _at(self, site: Point, relative: bool, seed: int) -> Verdict:
        gradient = self._pair.gradient(site.x, noise(site.y, seed) * site.y.isfinite())
        direction = self._restrict(site.direction(seed + 1, relative=relative) * gradient.isfinite())
        if not direction.any():
            return Verdict()
        if self._quick and not gradient.any() and not (probe := site.slope(direction, 1e-4)).size and probe.lost < 0.5:
            return Verdict(only_zeros=True)
        movable = len(direction) if self._restrict is unrestricted else self._restrict(noise(site.x, 0)).count_nonzero()
        unmoved = 1 - int(direction.count_nonzero()) / int(movable)
        slope = site.best_slope(direction)
        verdict = self._along(site, slope, seed)
        if verdict.witness is not None and (step := self._coarser_step(verdict.witness)):
            verdict = self._along(site, site.slope(direction, step), seed)
        return replace(verdict, lost=max(verdict.lost, unmoved))

    def _along(self, site: Point, slope: Slope, seed: int) -> Verdict:
        precision, lost, zeros = math.inf, slope.lost, False
        for found in self._projections(site, slope, seed):
            scale, margin, residual = found.scale, found.noise, abs(found.residual)
            if not math.isfinite(residual + margin):
                continue
            if residual > margin + self._tolerance * scale:
                return Verdict(witness=found) if self._confirmed(found) else Verdict()
            if not (found.aligned or self._quick) and (single := self._one_element(found)) is not None:
                return Verdict(witness=single)
            if found.slope.size:
                precision = min(precision, 2 * margin / scale + self._tolerance) if scale else precision
            elif abs(found.analytic) <= margin / 10 and found.weights.any():
                # Both are zero, to rounding.
                zeros = True
        return Verdict(precision, None, lost, only_zeros=zeros and precision == math.inf)

    def _projections(self, site: Point, slope: Slope, seed: int) -> Iterator[Projection]:
        """Random signs find a fault in any one element. Aligned signs give a small common factor its full weight."""

        def project(slope: Slope, weights: Tensor, aligned: bool = False) -> Projection:
            gradient = self._pair.gradient(site.x, weights)
            return Projection(site, slope, weights, gradient.where(slope.direction != 0, 0), aligned)

        weights = noise(site.y, seed + 2)
        # A few steep elements must not drown the others.
        level = (10 * slope.size / slope.value.abs()).clamp(max=1) if slope.size else 1
        first = project(slope, weights * slope.trusted * level)
        yield first
        if self._quick and slope.size:
            return
        signs = torch.where(first.gradient == 0, noise(site.x, seed + 3), first.gradient).sign()
        slope = site.slope(self._restrict(slope.direction.abs() * signs.nan_to_num(0.0)), slope.step)
        yield project(slope, weights.abs() * slope.value.sign() * slope.trusted, aligned=True)
        # A lone output must get both signs.
        others = noise(site.y, seed + 4)
        others[0] = others[0].copysign(-weights[0])
        yield project(slope, others * slope.trusted)

    def _confirmed(self, found: Projection) -> bool:
        """The slope must be the sum of those along two random parts of the direction, at another step. Noise isn't."""
        direction = found.slope.direction
        part = self._restrict(direction * (0.5 + 0.3 * noise(direction, 7)))
        halves = [found.along(piece, 0.83 * found.slope.step) for piece in (part, direction - part)]
        # The parts meet other kinks than the whole did, so those elements keep the slope of the whole.
        total = halves[0].slope.value + halves[1].slope.value
        clean = halves[0].slope.error + halves[1].slope.error <= 30 * found.slope.error
        if len(total) > 100 and (clean | (found.weights == 0)).sum() > 0.9 * len(total):
            total = total.where(clean, found.slope.value)
        return abs(float(found.weights @ total) - found.numerical) < 0.3 * abs(found.residual)

    def _coarser_step(self, found: Projection) -> float | None:
        """A forward that rounds inside, or bisects, has its true slope only over steps that span many of its stairs."""
        for step in (3e-3, 3e-2):
            if step > 10 * found.slope.step:
                coarse = found.along(found.slope.direction, step)
                if abs(coarse.residual) <= coarse.noise + self._tolerance * coarse.scale < 0.4 * abs(found.residual):
                    return step
        return None

    def _one_element(self, found: Projection) -> Projection | None:
        """In a large input, one wrong element is a small part of the whole, but still far above the noise."""
        usual = typical(found.gradient * found.slope.direction)
        if abs(found.residual) <= found.noise + 5 * self._tolerance * usual:
            return None
        single = narrowed(found, self._restrict)
        allowed = single.noise + self._tolerance * max(single.scale, usual)
        return single if abs(single.residual) > allowed and self._confirmed(single) else None
