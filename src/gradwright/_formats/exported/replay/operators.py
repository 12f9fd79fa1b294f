"""ATen operators on the values of a trace: with numbers that are held in tensors, and without their writes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...._ir.interpret import call_aten
from ...._objects.trees import leaves, tree_map
from ...._torch_private.older import SOLVE_TRANSPOSES
from ...._torch_private.operators import Formal, Overload, overloads, schema
from .numbers import Held, hold

aten = torch.ops.aten
_FILLS = frozenset(("full", "full_like", "new_full", "scalar_tensor", "fill"))
_NUMBER_TYPES = {"number": "Tensor", "Optional[number]": "Optional[Tensor]"}
# A view fails on strides that it doesn't fit, and those of a trace are not always eager's.
_ANY_STRIDES = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}


def _types(formals: Sequence[Formal]) -> list[str]:
    return [formal.type for formal in formals if not formal.is_out]


@functools.cache
def _on_tensors(op: Overload) -> Overload | None:
    """The overload that takes tensors where `op` takes its operands as numbers."""
    own = schema(op)
    wanted = [f.type if f.keyword_only or f.name == "alpha" else _NUMBER_TYPES.get(f.type, f.type) for f in own.formals]
    found = (other for other in overloads(own.name) if [f.type for f in schema(other).formals] == wanted)
    return next(found, None) if wanted != _types(own.formals) else None


@functools.cache
def functional_form(op: Overload) -> Overload | None:
    """The overload that returns what `op` writes, and takes its arguments except those for `out`."""
    own = schema(op)
    if torch.Tag.nondeterministic_seeded in op.tags and not any(formal.is_out for formal in own.formals):
        return None
    for other in overloads(own.name.removesuffix("_")):
        formals = schema(other).formals
        if not any(formal.written for formal in formals) and _types(formals) == _types(own.formals):
            return other
    return None


def _select(tensor: torch.Tensor, dim: int, index: Held) -> torch.Tensor:
    place = torch.where(index.tensor < 0, index.tensor + tensor.size(dim), index.tensor)
    return tensor.index_select(dim, place.reshape(1).to(tensor.device)).squeeze(dim)


def _with_held(op: Overload, args: list[Any]) -> Any:
    own = schema(op)
    numbers = [i for i, formal in enumerate(own.formals) if formal.type in _NUMBER_TYPES and args[i] is not None]
    if op is aten.select.int and not isinstance(args[1], Held):
        return _select(*args)
    if any(isinstance(args[i], Held) for i in numbers) and (own.name in _FILLS or _on_tensors(op)):
        # The same call on constants gives the dtype and the shape.
        constants = [a.stand_in if i in numbers and isinstance(a, Held) else a for i, a in enumerate(args)]
        like = call(op, constants)
        if own.name in _FILLS:
            return args[numbers[0]].tensor.to(like).expand_as(like).clone()
        other = _on_tensors(op)
        assert other is not None
        dtype = like.dtype
        if dtype is torch.bool and (tensors := [arg for arg in args if isinstance(arg, torch.Tensor)]):
            dtype = torch.result_type(tensors[0], constants[numbers[0]])
        # ATen computes in float32 with a number that meets a narrower float.
        dtype = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 and like.dtype is dtype else dtype
        operands = [i for i in numbers if "Tensor" in schema(other).formals[i].type]
        result = call(other, [hold(a).tensor.to(dtype) if i in operands else a for i, a in enumerate(args)])
        return result if result.dtype is like.dtype else result.to(like.dtype)
    return call_aten(op, tree_map(lambda arg: arg.tensor.item() if isinstance(arg, Held) else arg, args))


def call(op: Overload, args: Sequence[Any]) -> Any:
    op = _ANY_STRIDES.get(op, op)
    if SOLVE_TRANSPOSES and op in (aten.linalg_solve.default, aten.linalg_solve_ex.default):
        # Every release factors a matrix alike if it lies by columns, so a backward in the graph then holds on each.
        args = [args[0].mT.clone(memory_format=torch.contiguous_format).mT, *args[1:]]
    return _with_held(op, list(args)) if any(isinstance(arg, Held) for arg in leaves(args)) else call_aten(op, args)


def overwritten(op: Overload, args: Sequence[Any]) -> tuple[list[torch.Tensor], Any]:
    """The new values of the tensors that `op` writes to, and its result if it has one of its own."""
    own, other = schema(op), functional_form(op)
    targets = leaves([arg for formal, arg in zip(own.formals, args, strict=True) if formal.written])
    if own.name == "zero_":
        return [torch.zeros_like(args[0])], None
    if own.name in ("copy_", "fill_") and isinstance(args[1], torch.Tensor):
        # Their functional forms lose their derivatives in `run_decompositions`.
        return [args[1].to(args[0]).expand_as(args[0]).clone()], None
    if other is not None:
        results = leaves(call(other, [arg for f, arg in zip(own.formals, args, strict=True) if not f.is_out]))
        if len(results) == len(targets):
            return [r if r.dtype is t.dtype else r.to(t.dtype) for r, t in zip(results, targets, strict=True)], None
    copies = [tree_map(torch.clone, arg) if f.written else arg for f, arg in zip(own.formals, args, strict=True)]
    result = call(op, copies)
    return leaves([arg for formal, arg in zip(own.formals, copies, strict=True) if formal.written]), result
