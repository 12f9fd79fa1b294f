"""An ATen node: which memory its results are in, and what it overwrites."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.counting import is_only_joined
from ...._ir.effects import is_random, written
from ...._ir.facts import is_elementwise
from ...._ir.graph import Aten, Node
from ...._ir.linear_terms import none_of
from ...._objects.trees import leaves, tree_map
from ...._torch_private.operators import Overload, overloads, schema
from ...._torch_private.tracing import example_of, is_certain, shares_memory
from . import operators, rewrites, saving
from .attempts import unexportable
from .draws import WITH_DRAWS
from .flow import NEVER, OWN_LEAF, Flow
from .memory import Content, Ref, View
from .numbers import Held, compute, is_symbolic
from .rows import Rows, joined

if TYPE_CHECKING:
    from .replayer import Replayer

aten = torch.ops.aten
# These read the elements that some indices name.
LOOKUPS = frozenset(("index", "index_select", "gather", "take", "take_along_dim", "embedding"))


def run_operator(replayer: Replayer, node: Aten, args: list[Any]) -> Sequence[Any]:
    if args and isinstance(args[0], Rows):
        rows, records = args[0].stacked, replayer.records(node)
        result = joined(node.name, replayer.tensors(rows, cut=not records), args[1])
        return [replayer.memory.new(result, replayer.flow(rows) if records else NEVER)]
    is_split = node.name == "unbind" and args[1] == 0 and is_symbolic(replayer.tensors(args[0]).size(0))
    if is_split and replayer.records(node) and is_only_joined(node.results[0], replayer.root):
        replayer.require(compute("gt", [replayer.tensors(args[0]).size(0), 0]), "stack expects a non-empty TensorList")
        return [Rows(Ref(args[0].place))]
    if replayer.is_fixed(node):
        text = f"an argument of {node.name} is {{}}"
        args = tree_map(lambda a: replayer.fix(a, node, text) if type(a) is Held and a.example is not None else a, args)
    from_data = [arg for arg in leaves(args) if isinstance(arg, Held) and arg.example is None]
    if replayer.taken is not None and any(type(a.stand_in) is int for a in from_data) and not is_elementwise(node):
        raise unexportable("this could fail on the side of a branch that eager doesn't take", node.location)
    if node.name in ("detach", "detach_", "requires_grad_", "set_data") or torch.Tag.inplace_view in node.op.tags:
        return _move(replayer, node, args)
    if node.name in ("squeeze", "squeeze_copy"):
        _fix_ones(replayer, node, args)
    if node.name.endswith("_like") or node.name.startswith("new_"):
        like = replayer.memory.at(args[0].place)
        return [replayer.memory.new(operators.call(node.op, [like, *replayer.tensors(args[1:], cut=True)]))]
    cut = not replayer.records(node)
    formals = schema(node.op).formals
    operands = [Ref(a.place) if f.written and type(a) is Ref else a for f, a in zip(formals, args, strict=True)]
    if cut:
        # Eager's forward mode goes on under `no_grad`.
        replayer.refuse_tangents(args)
    # Such as `type_as`, which takes no values from its second argument.
    given, flow = (
        replayer.tensors(operands, cut=cut),
        NEVER if cut else replayer.flow(args[0] if node.name.endswith("_as") else args),
    )
    if node.name in LOOKUPS and (taken := replayer.taken) is not None:
        # On the side that eager doesn't take, the indices may be out of range.
        given[1:] = tree_map(lambda index: index * taken.tensor if _is_index(index) else index, given[1:])
    if replayer.draw is not None and is_random(node):
        results: Sequence[Any] = [replayer.memory.new(WITH_DRAWS[node.name](replayer.draw, *given), flow)]
    elif any(formal.written for formal in formals):
        results = _overwrite(replayer, node, args, [*given], flow)
    elif written(node):
        results = _normalise(replayer, node, args, [*given], flow)
        # Backward is handed the statistics that are updated, and doesn't read them.
        unread = _updated_statistics(node, given)
        args, given = ([None if i in unread else item for i, item in enumerate(items)] for items in (args, given))
    else:
        results = _results(replayer, node.op, args, given, rewrites.call(node.op, given), flow, cut=cut)
    if replayer.matters(flow):
        saving.note_operator(replayer, node, args, given, results)
    return results


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def _fix_ones(replayer: Replayer, node: Aten, args: list[Any]) -> None:
    """A rank is fixed, and so is whether a size that gets squeezed is 1."""
    shape = replayer.tensors(args[0]).shape
    for dim in (leaves(args[1]) if len(args) > 1 else range(len(shape))) if shape else ():
        replayer.fix(shape[dim] == 1, node, "a size that is squeezed is not 1")


def _results(
    replayer: Replayer, op: Overload, args: list[Any], given: list[Any], result: Any, flow: Flow, *, cut: bool
) -> list[Any]:
    name, base = schema(op).name, args[0] if args else None
    always = name in ("view", "view_as", "select")

    def ref(position: int, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if not isinstance(base, Ref) or not (always or shares_memory(tensor, given[0])):
            return replayer.memory.new(tensor, flow)

        def apply(source: torch.Tensor) -> Any:
            return leaves(operators.call(op, [source, *given[1:]]))[position]

        stops = cut or op is aten.view.dtype
        return replayer.memory.view(base.place, View(name, apply, given[1:]), tensor, cut=stops)

    positions = iter(range(len(leaves(result))))
    refs = tree_map(lambda tensor: ref(next(positions), tensor), result)
    return list(refs) if len(schema(op).returns) > 1 else [refs]


def _overwrite(replayer: Replayer, node: Aten, args: list[Any], given: list[Any], flow: Flow) -> Sequence[Any]:
    formals = schema(node.op).formals
    targets = leaves([arg for formal, arg in zip(formals, args, strict=True) if formal.written])
    is_recorded = replayer.differentiable and replayer.matters(flow)
    if is_recorded and formals[0].written and type(args[0]) is Ref and saving.keepers_of(args[0].place.cell):
        # The old tensor is about to get a new version, so this operator must not save it.
        given[0] = given[0].clone()
    tensors, result = operators.overwritten(node.op, given)
    if is_recorded and node.name in ("zero_", "copy_", "fill_") and replayer.flow(args[0]):
        # Eager gives zeros, and not None, to what has been overwritten.
        tensors = [tensors[0] + none_of(given[0]).sum()]
    for ref, tensor in zip(targets, tensors, strict=True):
        if formals[-1].is_out and is_certain(replayer.tensors(ref).numel() == 0):
            ref.place = replayer.memory.new(tensor, flow).place
            continue
        tensor = tensor.reshape(replayer.tensors(ref).shape) if formals[-1].is_out else tensor
        replayer.write(node, ref, tensor, flow, seen=replayer.records(node))
    refs = replayer.refs(result, flow)
    return refs if len(schema(node.op).returns) > 1 and node.results else [refs]


def _updated_statistics(node: Aten, given: list[Any]) -> list[int]:
    """Batch and instance norm update these arguments without a word in their schemas."""
    names = [formal.name for formal in schema(node.op).formals]
    updates = given[names.index("training" if "training" in names else "use_input_stats")]
    return [names.index("running_mean"), names.index("running_var")] if updates else []


def _normalise(replayer: Replayer, node: Aten, args: list[Any], given: list[Any], flow: Flow) -> Sequence[Any]:
    places = _updated_statistics(node, given)
    for index in places:
        given[index] = replayer.tensors(args[index], cut=True).clone() if replayer.keeps_state else None
    result = replayer.refs(operators.call(node.op, given), flow)
    for index in places if replayer.keeps_state else ():
        cell = args[index].place.cell
        replayer.memory.contents[cell] = replayer.memory.contents[cell]._replace(flow=NEVER)
        replayer.write(node, args[index], given[index], NEVER, seen=False, quiet=True)
    return result if len(node.results) > 1 else [result]


def _move(replayer: Replayer, node: Aten, args: list[Any]) -> Sequence[Any]:
    """Operators that change which memory a tensor stands for, or whether it has a gradient."""
    ref, name = args[0], node.name
    if name == "detach":
        return [Ref(replace(ref.place, cut=True))]
    if name == "detach_" or (name == "requires_grad_" and not args[1]):
        ref.place = replace(ref.place, cut=True)
    elif name == "requires_grad_":
        tensor = replayer.tensors(ref)
        if replayer.autograd_runs and not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
        if ref.place.views or ref.place.cut:
            ref.place.cell.frozen = "a tensor that has been made a leaf under another name"
            ref.place = replayer.memory.new(tensor, OWN_LEAF).place
        else:
            replayer.memory.contents[ref.place.cell] = Content(tensor, OWN_LEAF | replayer.flow(ref))
    elif name == "set_data":
        tensor = replayer.tensors(args[1], cut=True).reshape(replayer.tensors(ref).shape)
        replayer.write(node, ref, tensor, NEVER, seen=False, quiet=True)
    elif name in ("resize_", "resize_as_"):
        _resize(replayer, node, ref, args[1] if name == "resize_" else replayer.tensors(args[1]).shape)
    else:
        types = [formal.type for formal in schema(node.op).formals]
        (op,) = [o for o in overloads(name.removesuffix("_")) if [f.type for f in schema(o).formals] == types]
        if name == "squeeze_":
            _fix_ones(replayer, node, args)
        _review(replayer, ref, op, args[1:], node)
    return []


def _check_own(replayer: Replayer, ref: Ref, node: Node) -> None:
    if replayer.lends and any(ref is replayer.values[param] for param in replayer.root.params):
        raise unexportable("it changes the shape of an input in place", node.location)


def _resize(replayer: Replayer, node: Aten, ref: Ref, shape: Sequence[Any]) -> None:
    tensor, count = replayer.tensors(ref), math.prod(shape)
    if example_of(count) == example_of(tensor.numel()):
        _review(replayer, ref, aten.reshape.default, [shape], node)
        return
    _check_own(replayer, ref, node)
    values = torch.cat([tensor.flatten(), tensor.new_zeros(count)]).narrow(0, 0, count).reshape(shape)
    ref.place.cell.frozen = "a tensor that has been resized under another name"
    ref.place = replayer.memory.new(values, replayer.flow(ref)).place


def _review(replayer: Replayer, ref: Ref, op: Overload, more: list[Any], node: Node) -> None:
    _check_own(replayer, ref, node)
    given = [replayer.tensors(ref), *more]
    ref.place = _results(replayer, op, [ref], given, operators.call(op, given), replayer.flow(ref), cut=False)[0].place
