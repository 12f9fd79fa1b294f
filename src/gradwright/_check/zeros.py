"""Other values, for an example on which a gradient is zero. Zero times any mistake is zero, so it would show none.

That happens behind a layer that starts at zero, a closed gate or a saturated clamp.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from .mapping import noise
from .pair import flat, shaped
from .subject import Subject
from .surrogates import far_points
from .surroundings import is_blank, zeros_and_ones


def varied(x: Tensor, seed: int) -> Tensor:
    """Zeros rise and the rest shrink, which stays inside the usual domains. A symmetric matrix stays symmetric."""
    shift = 0.1 * noise(x.real, seed).abs()
    if x.dim() >= 2 and x.shape[-1] == x.shape[-2]:
        shift = (shift + shift.mT) / 2
    return shift.to(x.dtype).where(x == 0, x * (1 - shift))


def _filled(subject: Subject) -> Subject:
    """The subject with other values in each tensor that is all zeros."""
    args = list(subject.args)
    for position, arg in enumerate(args):
        if is_blank(arg):
            args[position] = varied(arg, 20 + position) if position in subject.sources else zeros_and_ones(arg)
        elif isinstance(arg, Tensor) and arg.dtype is torch.bool and not arg.is_sparse and not arg.any():
            args[position] = zeros_and_ones(arg.float()).bool()
    return subject.variant(tuple(args), dataclasses.replace(subject.setting, fills_zeros=True))


def _is_zero(arg: object) -> bool:
    return type(arg) is float and arg == 0


def _moved(subject: Subject, sources: Collection[int]) -> Iterator[Subject]:
    far = {index: [shaped(x, like) for x in far_points(flat(like))] for index, like in enumerate(subject.point)}
    for attempt in range(len(far[0])):
        yield subject.at([far[i][attempt] if i in sources else x for i, x in enumerate(subject.point)])


def alternatives(subject: Subject, source: int | None = None) -> Iterator[Subject]:
    """The subject on other examples, nearest first: without zeros, and then with `source` or all inputs far away."""
    yield (filled := _filled(subject))
    if source is not None and len(subject.point) > 1:
        yield from _moved(filled, [source])
    yield from _moved(filled, range(len(subject.point)))
    # Last, since a number that is zero may be an option that is switched off.
    if any(map(_is_zero, filled.args)):
        yield filled.variant(tuple(0.5 if _is_zero(arg) else arg for arg in filled.args))


def responding_outputs(subject: Subject, source: int) -> set[int]:
    """The outputs that change when input `source` moves a little. A Function need not run on these values."""
    with contextlib.suppress(Exception):
        point = [varied(x, 40).lerp(x, 0.9) if i == source else x for i, x in enumerate(subject.point)]
        pairs = enumerate(zip(subject.values(subject.point), subject.values(point), strict=True))
        return {k for k, (a, b) in pairs if a.shape == b.shape and a.isfinite().all() and (a != b).any()}
    return set()


def _live_gradients(subject: Subject) -> set[int]:
    """The inputs whose gradient is not zero. None count if a gradient is not finite, or if the Function raises."""
    try:
        grads = subject.pull(subject.point, subject.cotangents())
    except Exception:
        return set()
    finally:
        subject.state.restore()
    given = {index: grad for index, grad in enumerate(grads) if grad is not None}
    if not all(grad.isfinite().all() for grad in given.values()):
        return set()
    return {index for index, grad in given.items() if grad.any()}


def most_telling(subject: Subject) -> Subject:
    """The example, unless more gradients differ from zero on another. For the rules that compare two runs."""
    best, live = subject, _live_gradients(subject)
    others = alternatives(subject)
    while len(live) < len(subject.point) and (other := next(others, None)) is not None:
        if (found := _live_gradients(other)) > live:
            best, live = other, found
    return best
