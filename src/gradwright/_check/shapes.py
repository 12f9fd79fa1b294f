"""A backward that is right for the example's shape may owe that to the shape: a bare `squeeze()`, or equal sizes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._contract import codes
from .._contract.call import as_tuple, is_differentiable
from .._findings.errors import summary
from .._findings.finding import Finding
from .._objects.functions import backward_of, is_library
from .comparison import Comparison
from .constraints import constraints
from .mapping import noise
from .pair import Pair
from .raised import raised_at
from .subject import Subject, context_of
from .zeros import varied

_MOST_VARIANTS, _MOST_ELEMENTS = 6, 100_000
_ADVICE = "Give squeeze, sum and transpose their dimensions, and take every size from the tensors."


def _stays_in_torch(subject: Subject) -> bool:
    """An extension that is given a pointer may crash the process on sizes that it doesn't expect."""
    foreign = False

    def notice(frame: Any, event: str, callee: Any) -> None:
        nonlocal foreign
        if event == "c_call":
            foreign |= callee.__name__ == "data_ptr" or not is_library(callee.__module__ or "builtins")
        elif event == "call":
            foreign |= frame.f_code.co_name == "data_as" or "ctypes" in frame.f_code.co_names

    if sys.getprofile() is not None:
        return False
    cotangents = subject.cotangents()
    sys.setprofile(notice)
    try:
        subject.pull(subject.point, cotangents)
    finally:
        sys.setprofile(None)
    return not foreign


def _cut(tensor: Tensor, size: int, dims: Callable[[int], bool]) -> Tensor:
    return tensor[tuple(slice(size) if dims(dim) else slice(None) for dim in range(tensor.dim()))]


def _changes(shape: torch.Size) -> Iterator[Callable[[Tensor], Tensor]]:
    """Ways to change every tensor of a call alike. `shape` is that of its main input."""
    for dim, size in enumerate(shape):
        if size == 1 and dim == 0:
            yield lambda t: torch.cat([t, varied(t, 50) if is_differentiable(t) else t]) if t.shape[:1] == (1,) else t
        if size > 1 and shape.index(size) == dim:
            yield lambda t, size=size: _cut(t, 1, lambda d: t.shape[d] == size)  # type: ignore[misc]
    for dim, size in enumerate(shape):
        # Equal sizes hide a dimension that is taken for another.
        for new in (1, size - 1) if size > 2 and shape.count(size) > 1 else ():
            yield lambda t, dim=dim, new=new: _cut(t, new, dim.__eq__) if t.shape == shape else t  # type: ignore[misc]
    yield lambda t: torch.stack([t, varied(t, 51) if is_differentiable(t) else t]) if t.shape == shape else t


def _variants(subject: Subject) -> Iterator[Subject]:
    """Those on which forward runs and is finite."""
    kept, seen = subject.ties.reached_slots(), {tuple(x.shape for x in subject.point)}
    for change in _changes(max(subject.point, key=Tensor.dim).shape):
        other = None
        with contextlib.suppress(Exception):
            args = [change(a) if isinstance(a, Tensor) and i not in kept else a for i, a in enumerate(subject.args)]
            candidate = subject.variant(tuple(a.contiguous() if isinstance(a, Tensor) else a for a in args))
            shapes = tuple(x.shape for x in candidate.point)
            is_new = shapes not in seen and sum(x.numel() for x in candidate.point) <= _MOST_ELEMENTS
            if is_new and all(y.numel() and y.isfinite().all() for y in candidate.values(candidate.point)):
                seen.add(shapes)
                other = candidate
        subject.state.restore()
        if other is not None and len(seen) <= _MOST_VARIANTS + 1:
            yield other


def _returned_shape(subject: Subject, source: int) -> list[int] | None:
    """What backward itself returns. Autograd sums a gradient that is too large down to the input, in silence."""
    with contextlib.suppress(Exception), subject.running(subject.point) as run:
        grads = [noise(result, 0) if is_differentiable(result) else None for result in run.results]
        with torch.no_grad():
            returned = as_tuple(backward_of(subject.function)(context_of(run.results), *grads))
        return list(returned[subject.sources[source]].shape)
    return None


def _is_same_kind(example: Tensor, other: Tensor) -> bool:
    """A Function may be meant for one rank, or for square matrices, without forward saying so."""
    squares = [x.dim() > 1 and x.shape[-1] == x.shape[-2] for x in (example, other)]
    return example.dim() == other.dim() and squares[1] >= squares[0]


def _judged(other: Subject, exact: list[Pair], tolerance: float) -> Finding | None:
    shapes = " and ".join(f"{name} has shape {list(x.shape)}" for name, x in zip(other.names, other.point, strict=True))
    results = other.values(other.point)
    try:
        other.pull(other.point, other.cotangents())
    except Exception as error:
        message = f"{other.name}.backward fails when {shapes}, which forward accepts: {summary(error)}"
        line = raised_at(error) or other.gradient_line(0)
        return codes.GRADIENT_SHAPE(
            message, line, help=f"If such shapes can occur, mend it. {_ADVICE}", severity="note"
        )
    for old in exact:
        pair = Pair(other, old.source, old.outputs, results)
        if Comparison(pair, tolerance, quick=True).verdict().witness is None:
            continue
        if Comparison(pair, tolerance).verdict().witness is None:
            continue
        title, line = f"{other.name}'s gradient for {pair.name}", other.gradient_line(pair.source)
        returned, own = _returned_shape(other, pair.source), list(pair.like.shape)
        is_summed = returned is not None and returned != own and all(list(y.shape) != returned for y in results)
        assert isinstance(old.mapping, Subject)
        is_summed = is_summed and _returned_shape(old.mapping, old.source) == list(old.like.shape)
        if is_summed and _is_same_kind(old.like, pair.like):
            message = f"{title} has shape {returned} when {shapes}. Autograd sums that down to a wrong gradient"
            return codes.GRADIENT_SHAPE(message, line, help=_ADVICE, severity="warning")
        message = f"{title} is right on the example, but wrong when {shapes}, which forward accepts"
        return codes.WRONG_GRADIENT(
            message, line, help=f"If such shapes can occur, mend it. {_ADVICE}", severity="note"
        )
    return None


def judge(subject: Subject, exact: list[Pair], tolerance: float) -> list[Finding]:
    """The gravest finding, if any. `exact` are the pairs that were right on the example."""
    widest = {pair.source: pair for pair in sorted(exact, key=lambda pair: len(pair.outputs))}
    pairs = list(widest.values())[:3]
    # A part of a symmetric or normalised input is neither.
    if not pairs or any(next(constraints(pair), None) for pair in pairs) or not _stays_in_torch(subject):
        return []
    found: list[Finding] = []
    for other in _variants(subject):
        with contextlib.suppress(Exception):
            found += filter(None, [_judged(other, pairs, tolerance)])
    return sorted(found, key=lambda f: (f.severity == "note", f.code != codes.WRONG_GRADIENT.number))[:1]
