"""What backward has saved of a tensor that the model then overwrites.

In the graph a write makes a new tensor, so backward would go on with the old one. Eager's backward raises instead, or,
after a write that leaves the version alone, computes with the new values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import Aten, Node
from ...._ir.linear_terms import none_of
from ...._objects.trees import leaves, tensors_in, tree_map
from ...._torch_private import tracing as private
from ...._torch_private.operators import schema
from . import operators, questions
from .gradients import without_gradient
from .memory import Cell, Keeper, Ref
from .numbers import Held, compute

if TYPE_CHECKING:
    from .replayer import Replayer

_ADVICE = "Assign a new tensor in its place, or ship to .pt."


def _saved_by(node: Aten, given: list[Any], flowing: Sequence[torch.Tensor]) -> list[bool]:
    """For each tensor among `given`, and then among the results: whether backward keeps it. Autograd is asked."""
    saved: list[torch.Tensor] = []

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return torch.empty_like(leaf).requires_grad_(any(leaf is tensor for tensor in flowing)).clone()

    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0))
    with private.unrecorded(), private.unguarded(), torch.enable_grad():
        args = tree_map(stand_in, given)
        with hooks:
            results = operators.call(node.op, args)
    return [any(private.shares_memory(tensor, kept) for kept in saved) for tensor in tensors_in([args, results])]


def note_operator(replayer: Replayer, node: Aten, args: list[Any], given: list[Any], results: Sequence[Any]) -> None:
    """`node` has been run on `given`, which were the tensors of `args`, and a gradient may pass through it."""
    operands = [ref for ref in leaves(args) if isinstance(ref, Ref)]
    # Any buffer might need a gradient some day, but an operator raises if its running statistics do.
    statistics = [arg for formal, arg in zip(schema(node.op).formals, args, strict=True) if "running_" in formal.name]
    pairs = zip(operands, tensors_in(given), strict=True)
    flowing = [tensor for ref, tensor in pairs if replayer.flow(ref) and ref not in statistics]
    # Only a write makes anyone ask.
    saved = functools.cache(lambda: _saved_by(node, given, flowing))
    for position, ref in enumerate([*operands, *(ref for ref in leaves(results) if isinstance(ref, Ref))]):
        is_saved: Callable[[], bool] = functools.partial(lambda at: any(saved()[at : at + 1]), position)
        ref.place.cell.keepers.append(Keeper(is_saved, flowing, ref if position < len(operands) else None))


def keepers_of(cell: Cell) -> list[Keeper]:
    """Those that really keep it."""
    cell.keepers = [keeper for keeper in cell.keepers if keeper.is_saved()]
    return cell.keepers


def _require_unchanged(
    replayer: Replayer, node: Node, keepers: list[Keeper], old: torch.Tensor, new: torch.Tensor
) -> None:
    old, new = without_gradient(old), without_gradient(new)
    fine: Any = Held(((old == new) | ((old != old) & (new != new))).all())
    if replayer.differentiable:
        is_recorded = questions.any_needs_gradient([tensor for keeper in keepers for tensor in keeper.flowing])
        fine = compute("or", [fine, compute("not", [is_recorded])])
    replayer.demand(fine, "this write changes no value that backward needs", node.location, _ADVICE)


def before_write(replayer: Replayer, node: Node, ref: Ref, new: torch.Tensor, *, versioned: bool) -> None:
    """The cell of `ref` is about to get the tensor `new`. Makes backward notice that, as far as eager's does."""
    cell = ref.place.cell
    keepers, old = keepers_of(cell), replayer.memory.values(cell)
    if getattr(node, "name", "") == "set_data":
        # That gives one tensor other memory. Its views, and a result that was saved, keep the old.
        keepers = [keeper for keeper in keepers if keeper.operand is ref]
    cell.was_kept |= bool(keepers)
    if not keepers:
        return
    if not versioned:
        _require_unchanged(replayer, node, keepers, old, new)
    elif replayer.differentiable and replayer.taken is None:
        # This raises the version, and changes nothing.
        none_of(without_gradient(old)).zero_()
        cell.keepers = []


def write_through(node: Node, home: torch.Tensor, new: torch.Tensor, *, versioned: bool) -> None:
    """Really overwrites a tensor of the model, so that what this call and earlier ones have saved of it changes too."""
    if getattr(node, "name", "") == "set_data":
        # `run_decompositions` drops this, so the values come with the copy below.
        torch.ops.aten.set_data(home, without_gradient(home).clone())
    target = without_gradient(home)
    (target if versioned else private.with_own_version(target)).copy_(without_gradient(new))
