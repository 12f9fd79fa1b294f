"""`x[index]` and `x[index] = value`, in the steps that PyTorch takes."""

from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import Kind
from ..._objects.trees import is_sequence
from ..recorder import Recorder
from ..sequences import SymIter, SymSeq
from ..symbols import Maybe, concrete, negate, number_kind, plain_number
from .binding import call, item
from .creation import complex_operand, from_data


def _parts(recorder: Recorder, index: Any) -> list[Any]:
    spreads = type(index) is list and any(
        isinstance(i, slice | list | tuple | torch.Tensor) or i is None for i in index
    )
    parts = []
    for part in index if spreads or isinstance(index, tuple) else [index]:
        part = plain_number(concrete(part) if type(part) is Maybe else part)
        if is_sequence(part) or type(part) in (range, SymIter, SymSeq) or type(part).__name__ == "ndarray":
            part = part.tolist() if hasattr(part, "tolist") else list(part)
            part = from_data(recorder, part, None if part else torch.int64)
        if isinstance(part, torch.Tensor) and not _is_mask(recorder, part) and recorder.example(part).dim() == 0:
            int(recorder.fact("dim", part))
            part = item(recorder, part)
        if not (part is None or part is ... or isinstance(part, slice | torch.Tensor) or number_kind(part) is Kind.INT):
            raise recorder.stop(codes.CONSTRUCT, f"an index of type {part.__class__.__name__} can't be recorded")
        parts.append(part)
    return parts


def _is_mask(recorder: Recorder, tensor: torch.Tensor) -> bool:
    return recorder.example(tensor).dtype in (torch.bool, torch.uint8)


def _width(recorder: Recorder, part: Any) -> int:
    """How many dimensions `part` consumes."""
    if not isinstance(part, torch.Tensor):
        return int(part is not None and part is not ...)
    return int(recorder.fact("dim", part)) if _is_mask(recorder, part) else 1


def _apply(recorder: Recorder, tensor: torch.Tensor, parts: list[Any]) -> tuple[torch.Tensor, list[Any]]:
    """The view that the basic indices select, and the tensor indices that remain to be applied to it."""
    advanced: list[Any] = []
    has_tensors = any(isinstance(part, torch.Tensor) for part in parts)
    dim, from_end = 0, False
    for position, part in enumerate(parts):
        if part is ...:
            following = sum(_width(recorder, later) for later in parts[position + 1 :])
            if any(isinstance(later, torch.Tensor) for later in parts[position + 1 :]):
                skipped = int(recorder.fact("dim", tensor)) - following - dim
                advanced += [None] * skipped
                dim += skipped
            else:
                # Counting from the end leaves the rank free.
                dim, from_end = -following, True
        elif part is None:
            tensor = call(recorder, "unsqueeze", tensor, dim - from_end)
            advanced.append(None)
            dim += not from_end
        elif isinstance(part, slice):
            if any(bound is not None for bound in (part.start, part.stop, part.step)):
                step = 1 if part.step is None else part.step
                tensor = call(recorder, "slice", tensor, dim, part.start, part.stop, step)
            advanced.append(None)
            dim += 1
        elif isinstance(part, torch.Tensor):
            if recorder.example(part).dim() == 0:
                int(recorder.fact("dim", part))
                tensor, part = call(recorder, "unsqueeze", tensor, dim), call(recorder, "unsqueeze", part, 0)
            else:
                # With no dimensions, it would index in another way.
                recorder.guard(negate(recorder.fact("dim", part) == 0), f"{recorder.name_of(part)} is not 0-d")
            advanced.append(part)
            dim += _width(recorder, part) if position + 1 < len(parts) else 1
        else:
            tensor = call(recorder, "select", tensor, dim, part)
            dim += from_end
    while advanced and advanced[-1] is None:
        advanced.pop()
    return tensor, advanced if has_tensors else []


def get_item(recorder: Recorder, tensor: torch.Tensor, index: Any) -> Any:
    view, advanced = _apply(recorder, tensor, _parts(recorder, index))
    if advanced:
        return call(recorder, "index", view, advanced)
    return call(recorder, "alias", view) if view is tensor else view


def set_item(recorder: Recorder, tensor: torch.Tensor, index: Any, value: Any) -> None:
    parts, value = _parts(recorder, index), plain_number(concrete(value) if type(value) is Maybe else value)
    value = complex_operand(recorder, value, tensor) if type(value) is complex else value
    is_number = number_kind(value) is not None
    only = parts[0] if len(parts) == 1 else None
    if is_number and isinstance(only, torch.Tensor) and recorder.example(only).dtype is torch.bool:
        recorder.prim("mask_fill_", tensor, only, value)
        return
    view, advanced = _apply(recorder, tensor, parts)
    if is_number and not advanced:
        call(recorder, "fill_", view, value)
        return
    if is_number:
        value = call(recorder, "new_full", view, (), value)
    # Assignment ignores the value's leading dimensions of size one.
    while not advanced and recorder.example(value).dim() > recorder.example(view).dim():
        if recorder.example(value).shape[0] != 1:
            break
        value = call(recorder, "squeeze", value, 0)
    call(recorder, "index_put_", view, advanced, value) if advanced else call(recorder, "copy_", view, value)
