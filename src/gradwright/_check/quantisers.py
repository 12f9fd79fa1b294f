"""Stairs with a scale that is learned, or taken from the data. The slope in it is only part of its effect."""

import torch
from torch import Tensor

from .pair import Pair
from .slopes import Point, Slope
from .surrogates import jumps


def _only_rescales(site: Point, slope: Slope) -> bool:
    """Whether a small move stretches groups of outputs by common factors, and changes nothing else."""
    ratios = (slope.value / site.y)[slope.trusted & (site.y != 0) & (slope.value.abs() > slope.error)].sort().values
    if len(ratios) < 2:
        return False
    gaps = ratios.diff() > max(1e-7, 1e4 * site.pair.eps) * ratios.abs().max()
    return 1 + int(gaps.sum()) <= len(ratios) / 2 and bool((site.y.diff() != 0).any())


def _shifts_and_rescales(site: Point, slope: Slope) -> bool:
    """The same with an offset, over the tensor or each row: the slope is then a straight line in the output."""
    for width in (len(site.y), *site.pair.like.shape[-1:]):
        y, change = (values.view(-1, width) for values in (site.y, slope.value))
        y, change = y - y.mean(1, keepdim=True), change - change.mean(1, keepdim=True)
        gain = ((y * change).sum(1, keepdim=True) / y.square().sum(1, keepdim=True)).nan_to_num(0.0)
        if width > 3 and (change - gain * y).norm() < max(1e-6, 1e4 * site.pair.eps) * change.norm():
            return True
    return False


def _has_stairs(site: Point, slope: Slope) -> bool:
    def unexplained(step: float) -> Tensor:
        change = site.pair.value(site.x.add(slope.direction, alpha=step)) - site.y - step * slope.value
        return torch.where(slope.trusted, change, 0).nan_to_num(0.0, 0.0, 0.0)

    for step in (1e-4, 1e-3, 1e-2, 0.1, 0.6):
        change = unexplained(step)
        index = int(change.abs().argmax())
        if abs(change[index]) > 1e-3 * site.magnitude[index] and jumps(unexplained, site, step, index):
            return True
    return False


def moves_stairs(pair: Pair, beside_stairs: bool) -> bool:
    """Whether this input sets the scale of stairs, and so moves their edges too.

    `beside_stairs` says that the output is piecewise constant in another input.
    """
    site = Point(pair, pair.x + Point(pair, pair.x).moved(4))
    slope = site.best_slope(site.direction(5))
    own_scale = pair.size == len(pair.x) and (_only_rescales(site, slope) or _shifts_and_rescales(site, slope))
    return (beside_stairs or own_scale) and _has_stairs(site, slope)
