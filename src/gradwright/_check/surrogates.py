"""Forwards whose derivative is of no use, or that exist only for their backward: steps, and the identity."""

import enum
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .mapping import noise
from .pair import Pair, flat
from .slopes import Point

# Stairs finer than this, relative to the output, are taken for rounding inside a smooth forward.
_FINEST_STAIR = 1e-4


class Form(enum.Enum):
    SLOPED = enum.auto()
    STEPS = enum.auto()
    CONSTANT = enum.auto()
    # Flat around the example, and sloped elsewhere.
    PLATEAU = enum.auto()


def jumps(change_at: Callable[[float], Tensor], site: Point, step: float, index: int) -> bool:
    """Whether output `index` makes its change at a point, and not over a stretch: halving that doesn't wear it down."""
    change = float(change_at(step)[index])
    start, end, before, after = 0.0, step, 0.0, change
    for _ in range(12):
        middle = (start + end) / 2
        value = float(change_at(middle)[index])
        if abs(value - before) >= abs(after - value):
            end, after = middle, value
        else:
            start, before = middle, value
    return abs(after - before) > max(abs(change) / 100, 2 * site.pair.eps * float(site.magnitude[index]))


def _sweep(site: Point, largest: float, relative: bool = False) -> Form:
    """Lengthens a step until the output changes. On a slope, half the step makes half the change."""
    pair, direction = site.pair, site.direction(5, relative=relative)
    step = first = max(1e-13, 10 * pair.input_eps)
    form, rounded = Form.CONSTANT, False

    def change_at(distance: float) -> Tensor:
        return pair.value(site.x.add(direction, alpha=distance)) - site.y

    while step <= largest and (form is Form.CONSTANT or step <= 100 * max(1e-8, pair.input_eps)):
        change = change_at(step).nan_to_num_(0.0, 0.0, 0.0)
        if change.any():
            size = change.abs() / site.magnitude
            whole = (change == change.round()) & (size > 4 * pair.eps) & (site.magnitude < 2**22)
            moved = (size > 16 * pair.eps) & ~whole
            # Stairs have treads: a step this short leaves most elements on theirs.
            if step == first and moved.sum() > len(moved) / 2:
                return Form.SLOPED
            fine = moved & (size <= max(_FINEST_STAIR, 200 * pair.eps))
            if fine.any():
                half = change_at(step / 2)
                if (fine & ((2 * half - change).abs() <= 0.25 * change.abs())).any():
                    return Form.SLOPED
            coarse = ((size > max(_FINEST_STAIR, 4 * pair.eps)) & ~fine) | whole
            if form is Form.CONSTANT and coarse.any():
                index = int((change.abs() * coarse).argmax())
                if not jumps(change_at, site, step, index):
                    return Form.SLOPED if rounded or step < 1e-4 else Form.PLATEAU
                form = Form.STEPS
            rounded = True
        step *= 10 if step < 10 else 1e3
    return Form.SLOPED if rounded and form is Form.CONSTANT and largest > 1e-3 else form


def far_points(x: Tensor) -> Iterator[Tensor]:
    """A clamp is the identity on some examples and flat on others. These points are meant to tell."""
    wobble = noise(x, 6)
    yield -1.5 * x * wobble.abs()
    yield 20 * x * wobble.abs()
    yield wobble * (wobble.abs() - 0.5) * 3


def form_of(pair: Pair) -> Form:
    example = Point(pair, pair.x)
    site = Point(pair, pair.x + example.moved(4))
    if not site.y.isfinite().any():
        site = example
    form = _sweep(site, 3 / min(site.scale, 1)) if site.y.isfinite().any() else Form.SLOPED
    short = 200 * max(1e-8, pair.input_eps)
    if form is Form.SLOPED or _sweep(site, short, relative=True) is Form.SLOPED:
        return Form.SLOPED
    for x in far_points(pair.x) if form is not Form.PLATEAU else ():
        far = Point(pair, x)
        if _sweep(far, short) is Form.SLOPED:
            return Form.PLATEAU
        if ((far.y - site.y).abs() > _FINEST_STAIR * site.magnitude).any():
            form = Form.STEPS
    return form


def says_straight_through(function: Any, pair: Pair) -> bool:
    """Whether the Function's name says that it passes the gradient straight through, and it does just that.

    No run can tell such a clamp from one that has lost its mask.
    """
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", function.__name__)
    if not re.search(r"\b(ste|(straight|pass) ?(through|thru))\b", " ".join(words).lower()) or pair.size != len(pair.x):
        return False
    weights = noise(pair.x, 0)
    return torch.allclose(pair.gradient(pair.x, weights), weights, rtol=4 * pair.eps, atol=0)


def is_identity(pair: Pair) -> bool:
    if len(pair.outputs) > 1 or pair.results[pair.outputs[0]].shape != pair.like.shape or pair.size != len(pair.x):
        return False
    for number, x in enumerate((pair.x, pair.x + Point(pair, pair.x).moved(4), *far_points(pair.x))):
        given, y = flat(pair.point(x)[pair.source]), pair.value(x)
        outside_domain = number > 0 and bool(y.isnan().all())
        if not outside_domain and not torch.allclose(y, given, rtol=2 * pair.eps, atol=0, equal_nan=True):
            return False
    return True
