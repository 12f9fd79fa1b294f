"""Says how a gradient is wrong, by trying the usual mistakes against the numerical derivative."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .comparison import TOLERANCE, Projection, Restriction, culprit, narrowed, unrestricted
from .mapping import Gradients, Tensors, noise
from .pair import element, flat, length
from .slopes import Point

_DIRECTIONS = 5


@dataclass(frozen=True)
class Mistake:
    """A usual way to get a gradient wrong. `what` goes on from "the gradient for x"."""

    what: str
    help: str
    # False where no pattern fits, and we can only show an element.
    named: bool = True
    # True where backward only passes over part of the incoming gradient, as a surrogate's mask does too.
    may_be_masked: bool = False
    factor: float = 0.0


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1


class Diagnosis:
    def __init__(self, witness: Projection, restrict: Restriction = unrestricted) -> None:
        self._restrict = restrict
        self._witness, self._pair = witness, witness.site.pair
        pair, site = self._pair, witness.site
        self._point, self._cotangents = pair.point(site.x), pair.cotangents(witness.weights)
        self._grads = pair.mapping.pull(self._point, self._cotangents)
        usable = witness.gradient.isfinite()
        samples = [witness.along(restrict(site.direction(100 + k) * usable)) for k in range(_DIRECTIONS)]
        samples = [witness, *(sample for sample in samples if sample.noise < 0.02 * sample.scale)]
        self._directions = torch.stack([sample.slope.direction for sample in samples])
        self._numerical = site.x.new_tensor([sample.numerical for sample in samples])
        self._allowed = site.x.new_tensor([sample.noise + TOLERANCE * sample.scale for sample in samples])

    def _fits(self, gradient: Tensor | None) -> bool:
        if gradient is None or len(self._numerical) < 3 or gradient.shape != self._pair.like.shape:
            return False
        misses = self._directions @ flat(gradient).nan_to_num(0.0) - self._numerical
        return bool((misses.abs() <= self._allowed).all()) and length(self._allowed) < length(self._numerical)

    def _pull(self, point: Tensors, cotangents: Gradients) -> Tensor | None:
        with contextlib.suppress(Exception):
            return self._pair.mapping.pull(point, cotangents)[self._pair.source]
        return None

    def _gives(self, cotangents: Gradients, expected: Tensor) -> bool:
        found = self._pull(self._point, cotangents)
        if found is None:
            return False
        finite = flat(expected).isfinite()
        return length(flat(found - expected)[finite]) <= 10 * TOLERANCE * length(flat(expected)[finite])

    @functools.cached_property
    def mistake(self) -> Mistake:
        name, grad = self._pair.name, self._grads[self._pair.source]
        if grad is None:
            return Mistake(
                f"is None, but the output depends on {name}", f"Return the gradient for {name} in its place."
            )
        if not grad.any():
            advice = "Use every incoming gradient, or pass an output that has none to ctx.mark_non_differentiable."
            return Mistake(f"is zero, but the output depends on {name}", advice, may_be_masked=True)
        return next(filter(self._holds_elsewhere, self._candidates(grad)), None) or self._entry()

    @functools.cached_property
    def _elsewhere(self) -> list[Mistake] | None:
        """The patterns that fit at other values. None if nothing can be measured there."""
        old = self._witness
        with contextlib.suppress(Exception):
            site = Point(self._pair, old.site.x + self._restrict(20 * old.site.moved(11)))
            slope = site.best_slope(self._restrict(site.direction(12)))
            weights = noise(site.y, 13) * slope.trusted
            there = Diagnosis(Projection(site, slope, weights, self._pair.gradient(site.x, weights)), self._restrict)
            grad = there._grads[self._pair.source]
            if grad is not None and len(there._numerical) >= 3 and length(there._allowed) < length(there._numerical):
                return list(there._candidates(grad))
        return None

    def _holds_elsewhere(self, mistake: Mistake) -> bool:
        """On equal values, or a single one, any wrong formula looks like a constant factor or a sign."""
        if self._elsewhere is None:
            return True
        if mistake.factor:
            return any(math.isclose(other.factor, mistake.factor, rel_tol=0.01) for other in self._elsewhere)
        return mistake in self._elsewhere

    def transposed(self) -> Mistake | None:
        grad = self._grads[self._pair.source]
        if grad is not None and _is_square(grad) and self._fits(grad.mT):
            return Mistake("is transposed", "Return its transpose, .mT.")
        return None

    def _candidates(self, grad: Tensor) -> Iterator[Mistake]:
        pair = self._pair
        others = [(i, name) for i, name in enumerate(pair.mapping.names) if i != pair.source]
        if self._gives([-2 * cotangent for cotangent in self._cotangents], grad):
            yield Mistake("ignores the incoming gradient", "Multiply by the incoming gradient: that is the chain rule.")
        # A power of two, which rounding inside backward doesn't disturb.
        if not self._gives([cotangent / -64 for cotangent in self._cotangents], grad / -64):
            yield Mistake("is not proportional to the incoming gradient", "A derivative is linear in that gradient.")
        for index, name in others:
            if self._fits(self._grads[index]) and not self._fits(-grad):
                yield Mistake(f"is swapped with that for {name}", "Return the gradients in the order of the arguments.")
        yield from self._factor(grad)
        yield from filter(None, [self.transposed()])
        if grad.dim() == 2 and self._fits(grad.reshape(grad.shape[::-1]).mT):
            yield Mistake("is reshaped where it should be transposed", "Undo a transpose with .mT, not with reshape.")
        for index, name in enumerate(pair.mapping.names):
            point = [x.mT if i == index and _is_square(x) else x for i, x in enumerate(self._point)]
            if point[index] is not self._point[index] and self._fits(self._pull(point, self._cotangents)):
                yield Mistake(f"is missing a transpose of {name}", f"Swap {name} and {name}.mT in this expression.")
        turned = [cotangent.mT if _is_square(cotangent) else cotangent for cotangent in self._cotangents]
        if any(map(_is_square, turned)) and self._fits(self._pull(self._point, turned)):
            advice = "Transpose the incoming gradient, or sum it over the other dimension."
            yield Mistake("has the last two dimensions of the incoming gradient the wrong way round", advice)
        if any(x.is_complex() for x in self._point):
            conjugated = self._pull([x.conj().resolve_conj() for x in self._point], self._cotangents)
            mirrored = self._pull(self._point, [c.conj().resolve_conj() for c in self._cotangents])
            if (
                self._fits(grad.conj())
                or self._fits(conjugated)
                or (mirrored is not None and self._fits(mirrored.conj()))
            ):
                yield Mistake("is missing a complex conjugate", "Return grad * derivative.conj().")
        yield from self._missing_sum(grad)

    def _repeats(self) -> list[int]:
        """The dimensions of the output along which the input is broadcast."""
        shape, output = self._pair.like.shape, self._pair.results[self._pair.outputs[0]].shape
        padded = (1,) * (len(output) - len(shape)) + tuple(shape)
        if len(padded) != len(output) or any(a not in (1, b) for a, b in zip(padded, output, strict=True)):
            return []
        return [dim for dim, size in enumerate(output) if padded[dim] < size]

    def _factor(self, grad: Tensor) -> Iterator[Mistake]:
        analytic = self._directions @ flat(grad).nan_to_num(0.0)
        size = length(self._numerical)
        factor = float(analytic @ (self._numerical / size)) / size if size else 0.0
        if not factor or not self._fits(grad / factor):
            return
        sizes = [self._pair.results[self._pair.outputs[0]].shape[dim] for dim in self._repeats()]
        if self._fits(-grad):
            yield Mistake("has the wrong sign", "Negate it.")
        for count in (*sizes, math.prod(sizes)):
            if count > 1 and self._fits(grad * count):
                what = f"is {count} times too small: a mean over a broadcast dimension, where a sum is needed"
                yield Mistake(what, "Use sum, not mean, over the dimensions that forward broadcasts.")
        if abs(factor - 1) > TOLERANCE:
            advice = f"Look for a missing constant factor of {1 / factor:.5g}."
            yield Mistake(f"is {factor:.5g} times the true one", advice, factor=factor)

    def _missing_sum(self, grad: Tensor) -> Iterator[Mistake]:
        """Backward then reads one slice of the incoming gradient, and changing the others changes nothing."""
        output = self._pair.outputs[0]
        for dim in self._repeats():
            for index in (0, -1):
                changed = noise(self._cotangents[output], 9)
                changed.select(dim, index).copy_(self._cotangents[output].select(dim, index))
                if self._gives([changed if k == output else c for k, c in enumerate(self._cotangents)], grad):
                    what = f"is missing the sum over dimension {dim}, along which forward broadcasts {self._pair.name}"
                    advice = "Sum over that dimension: .sum_to_size(shape) does it for any broadcast."
                    yield Mistake(what, advice, may_be_masked=True)

    def _entry(self) -> Mistake:
        """One entry of the Jacobian on which the two differ."""
        pair, site = self._pair, self._witness.site
        single = narrowed(self._witness, self._restrict)
        direction, slope = single.slope.direction, single.slope.value

        def residual(weights: Tensor) -> float:
            return float(pair.gradient(site.x, weights).nan_to_num(0.0) @ direction - weights @ slope)

        row = int(culprit(single.weights, single.residual, residual).abs().argmax())
        column = int(direction.abs().argmax())
        move, one = float(direction[column]), torch.zeros_like(slope).index_fill_(0, torch.tensor(row), 1)
        flat_there = abs(slope[row]) <= single.slope.error[row]
        numerical = 0.0 if flat_there else float(slope[row]) / move
        analytic = float(pair.gradient(site.x, one).nan_to_num(0.0) @ direction) / move + 0.0
        at = element(pair.name, pair.like, column)
        what = (
            f"is wrong: at {at} = {float(site.x[column]):.6g}, the slope of {pair.output_element(row)} is "
            f"{numerical:.6g}, and backward gives {analytic:.6g}"
        )
        advice = "Forward is flat there, so mask the gradient."
        if not flat_there:
            advice = "Look for a term or a factor of the chain rule that is missing at that element."
        return Mistake(what, advice, named=False)
