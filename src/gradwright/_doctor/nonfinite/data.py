"""NaN and inf that no operation of ours made: in which variable they came."""

import itertools
import sys
from typing import Any

import torch

from ..._torch_private import autograd as private
from ..evidence import holders, source, values
from ..evidence.holders import Holder
from ..evidence.sites import Stack
from ..run import Run
from .origin import Origin


def _is_data(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, torch.nn.Parameter) and private.node_of(tensor) is None


def _elements(tensor: torch.Tensor) -> str:
    bad = ~tensor.detach().isfinite()
    return f" in {int(bad.sum()):,} of {bad.numel():,} elements, first at {bad.nonzero()[0].tolist()}"


def suspects(found: list[tuple[Holder, Any]]) -> list[tuple[Holder, torch.Tensor]]:
    """The variables that hold NaN or +inf and no graph, the largest first. A -inf is usually a mask."""
    data = [(h, t) for h, t in holders.tensors(found) if _is_data(t) and not values.is_finite(t)]
    return sorted(((h, t) for h, t in data if values.worst(t) != "-inf"), key=lambda item: -item[1].numel())


def _array_with_nan(found: list[tuple[Holder, Any]], larger_than: int) -> Holder | None:
    numpy = sys.modules.get("numpy")
    arrays = (item for item in found if numpy and type(item[1]) is numpy.ndarray and item[1].dtype.kind == "f")
    return next((h for h, a in arrays if numpy and a.size > larger_than and not numpy.isfinite(a).all()), None)


def data_origin(run: Run, tensor: torch.Tensor, used_at: Stack, *, certain: bool) -> Origin:
    """A batch is a slice or a copy of a data set, whose variable is the better one to name."""
    found, what, memory = run.look(), values.worst(tensor), values.memory_of(tensor)
    aliases = [(h, t) for h, t in holders.tensors(found) if values.is_readable(t) and t.data_ptr() in memory]
    alike = [(h, t) for h, t in suspects(found) if values.worst(t) == what and t.numel() > tensor.numel()]
    holder, whole = max(
        (item for item in (*aliases, *alike) if not values.is_finite(item[1])),
        key=lambda item: item[1].numel(),
        default=(None, tensor),
    )
    array = _array_with_nan(found, whole.numel()) if what != "-inf" else None
    holder, elements = (array, "") if array else (holder, _elements(whole))
    store = holder and source.store_of(holder, run.user.files, used_at, with_graph=False)
    name = f"`{holder.path}`" if holder else f"an input of {values.describe(tensor)}"
    certain |= array is not None or not whole.untyped_storage().resizable() or whole.numel() > tensor.numel()
    assigned = store.statement.at() if store else None
    if holder is not None and store is None:
        # It is a function's argument.
        calls = itertools.pairwise(run.user.stack())
        assigned = next((caller.at() for site, caller in calls if site.code.co_name == holder.scope), None)
    return Origin(what, "data", name, used_at, run.step, elements, assigned=assigned, certain=certain)
