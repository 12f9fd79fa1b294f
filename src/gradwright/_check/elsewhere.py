"""A gradient that is right on the example may owe that to the example: weights of one, ties, or a narrow range."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .._contract import codes
from .._findings.finding import Finding
from .comparison import Comparison, Restriction, unrestricted
from .constraints import constraints, is_normalised
from .mapping import noise
from .pair import Pair, length
from .patterns import Diagnosis, Mistake
from .subject import Subject
from .zeros import varied

# Larger inputs cover more of the domain by themselves, and each probe costs as much as the check did.
_MOST_ELEMENTS = 100_000


def _is_uniform(x: Tensor) -> bool:
    """As a parameter is when it has just been made. Any single number is, so only 0 and 1 count."""
    values = x.reshape(-1)
    if not len(values) or not (values == values[0]).all():
        return False
    # Equal probabilities are a constraint, which distinct values would break.
    return not is_normalised(x) if len(values) > 1 else bool(values[0] == 0 or values[0] == 1)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and a.numel() > 0 and torch.equal(a, b)


def with_variety(subject: Subject) -> tuple[Subject, str] | None:
    """The subject with distinct values where the example has equal ones, and what those were. None if it has none."""
    point = subject.point
    uniform = {i for i, x in enumerate(point) if _is_uniform(x)}
    # Equal inputs hide gradients that are swapped. Other values would break a constraint, though.
    twins = {i for i, x in enumerate(point) if any(_equal(x, y) for y in point[:i]) and not is_normalised(x)}
    if not uniform and not twins:
        return None
    other = subject.at([varied(x, 20 + subject.sources[i]) if i in uniform | twins else x for i, x in enumerate(point)])
    return other, "an input whose elements are all alike" if uniform else "two inputs that are equal"


def _mistake(pair: Pair, x: Tensor, tolerance: float, restrict: Restriction = unrestricted) -> Mistake | None:
    """How backward is wrong with `x` as the input. A Function need not run there."""
    subject = pair.mapping
    assert isinstance(subject, Subject)
    with contextlib.suppress(Exception):
        moved = subject.at(pair.point(x))
        there = Pair(moved, pair.source, pair.outputs, moved.values(moved.point))
        witness = Comparison(there, tolerance, restrict, quick=True).verdict().witness
        return None if witness is None else Diagnosis(witness, restrict).mistake
    return None


def _at_ties(pair: Pair, tolerance: float) -> Mistake | None:
    """Tied elements may share a gradient in any way, but moved together they have one slope, which is their sum."""
    _, group, counts = pair.x.unique(return_inverse=True, return_counts=True)

    def together(direction: Tensor) -> Tensor:
        return direction.new_zeros(len(counts)).index_add_(0, group, direction).div_(counts)[group]

    if len(counts) == len(pair.x):
        return None
    shift = 0.01 * noise(counts.double(), 8).abs()[group]
    return _mistake(pair, torch.where(pair.x == 0, shift, pair.x * (1 - shift)), tolerance, together)


def _far_away(pair: Pair, tolerance: float) -> Mistake | None:
    one_sign = bool((pair.x >= 0).all() or (pair.x <= 0).all())
    mistakes = (_mistake(pair, factor * pair.x, tolerance) for factor in (10, -1)[: 1 + one_sign])
    return next(filter(None, mistakes), None)


def _saturates(pair: Pair) -> bool:
    """Whether a large incoming gradient, as under loss scaling, gives other than its share."""
    weights = noise(pair.joined(pair.results), 0)
    small, large = pair.gradient(pair.x, weights), pair.gradient(pair.x, 1024 * weights) / 1024
    return length(large - small) > 0.01 * length(small) > 0 and torch.equal(small, pair.gradient(pair.x, weights))


def judge(subject: Subject, exact: list[Pair], tolerance: float) -> Iterator[Finding]:
    """At most one finding for each input. What the Function may never meet is a note."""
    for source, name in enumerate(subject.names):
        own = [pair for pair in exact if pair.source == source and max(len(pair.x), pair.size) <= _MOST_ELEMENTS]
        if not own:
            continue
        pair = max(own, key=lambda pair: len(pair.outputs))
        title, line = f"{subject.name}'s gradient for {name}", subject.gradient_line(source)
        if next(constraints(pair), None) is not None and not _is_uniform(pair.like):
            continue
        if _at_ties(pair, tolerance):
            message = f"{title} is wrong at ties: the gradients of equal elements don't add up to their joint slope"
            advice = "Divide the gradient among the tied elements, or give it to one of them."
            yield codes.WRONG_GRADIENT(message, line, help=advice, severity="warning")
        elif mistake := _far_away(pair, tolerance):
            message = f"{title} is right on the example, but outside its range it {mistake.what}"
            advice = "If such values can occur, put some in the example."
            yield codes.WRONG_GRADIENT(message, line, help=advice, severity="note")
        elif _saturates(pair):
            message = f"{title} is not proportional to a large incoming gradient, as it must be under loss scaling"
            yield codes.WRONG_GRADIENT(message, line, help="Clip after backward, not inside it.", severity="note")
