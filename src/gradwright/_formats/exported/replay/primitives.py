"""The primitives of the IR, in a trace."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import Kind, Prim, values_in
from ...._ir.primitives import PRIMITIVES
from ...._torch_private.tracing import example_of, is_certain, length_of_formula
from . import operators, questions
from .attempts import unexportable
from .flow import NEVER, OWN_LEAF
from .gradients import without_gradient
from .memory import Ref
from .numbers import NUMBER_PRIMITIVES, Held, compute, hold

if TYPE_CHECKING:
    from .replayer import Replayer

aten = torch.ops.aten
# A padding that is worked out from a padded size has that size in it several times. Layer by layer such formulas
# multiply, until export takes hours. So beyond this many parts, one is taken as in the example, under a guard.
_LONGEST = 25
_ITEMS = {"item_float": torch.float64, "item_int": torch.int64, "item_bool": torch.bool}


def run_primitive(replayer: Replayer, node: Prim, args: list[Any]) -> Any:
    name = node.name
    if name in NUMBER_PRIMITIVES:
        if replayer.flags.intersection(values_in(node.args)):
            replayer.flags.update(node.results)
        result = compute(name, args)
        is_long = name in ("min", "max") and type(result) is torch.SymInt and length_of_formula(result) > _LONGEST
        return int(result) if is_long and example_of(result) is not None else result
    if name in questions.QUESTIONS:
        return questions.answer(replayer, node, args)
    if name in _ITEMS:
        return Held(replayer.tensors(args[0], cut=True).reshape(()).to("cpu", _ITEMS[name], copy=True))
    if name in ("from_floats", "from_ints"):
        dtype = torch.float64 if name == "from_floats" else torch.int64
        if any(type(number) not in (int, float, bool) for number in args[0]):
            return replayer.memory.new(torch.stack([hold(number).tensor.to(dtype) for number in args[0]]))
        return replayer.memory.new(torch.tensor(args[0], dtype=dtype))
    if name == "same_ints":
        equal = [compute("eq", pair) for pair in zip(*args, strict=False)]
        return functools.reduce(lambda a, b: compute("and", [a, b]), equal, len(args[0]) == len(args[1]))
    if name == "get" and isinstance(args[1], Held) and node.results[0].kind is Kind.TENSOR:
        stacked = torch.stack(replayer.tensors(args[0]))
        picked = replayer.memory.new(operators.call(aten.select.int, [stacked, 0, args[1]]), replayer.flow(args[0]))
        picked.place.cell.frozen = "an item that a loop takes from a list"
        return picked
    if name == "data":
        return Ref(replace(args[0].place, cut=True, versioned=False))
    if name == "mask_fill_":
        return _mask_fill(replayer, node, *args)
    if name in ("gradients", "backward", "has_grad", "grad_of"):
        return _autograd(replayer, node, args)
    if name in ("expanded", "reduced", "transposed", "dead_end", "last_scattered", "last_put"):
        return _transposing(replayer, name, args)
    if name == "autocast_enabled":
        return False
    is_fact = PRIMITIVES[name].reads is not None and args[0] is not None
    return PRIMITIVES[name].run(*([replayer.memory.at(args[0].place), *args[1:]] if is_fact else args))


def _transposing(replayer: Replayer, name: str, args: list[Any]) -> Any:
    """One of the primitives of a transposed backward, whose results are never overwritten."""
    given = replayer.tensors(args)
    if name in ("expanded", "reduced"):
        have, want = given[0].shape, given[1]
        if len(have) == len(want) and all(is_certain(a == b) for a, b in zip(have, want, strict=True)):
            return args[0]
    if name == "transposed":
        pairs = [(tensor, grad) for tensor, grad in zip(*given[:2], strict=True) if grad is not None]
        given[:2] = [tensor for tensor, _ in pairs], [grad for _, grad in pairs]
    return replayer.refs(PRIMITIVES[name].run(*given), replayer.flow(args))


def _mask_fill(replayer: Replayer, node: Prim, ref: Ref, chosen: Ref, number: Any) -> None:
    seen = replayer.records(node)
    tensor, mask = replayer.tensors([ref, chosen], cut=not seen)
    # A mask stands for the leading dimensions, where broadcasting would take it for the last.
    mask = mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim())) if mask.dim() < tensor.dim() else mask
    replayer.write(node, ref, operators.call(aten.masked_fill.Scalar, [tensor, mask, number]), NEVER, seen=seen)


def _autograd(replayer: Replayer, node: Prim, args: list[Any]) -> Any:
    if node.name == "has_grad" and not replayer.flow(args[0]).in_example:
        # As for a buffer. A model that sets `.grad` itself is refused.
        return False
    if node.name != "gradients" or not replayer.autograd_runs:
        advice = "Use torch.autograd.grad in the model's forward, or ship to .pt."
        raise unexportable("it has no .grad and no backward()", node.location, advice)
    outputs, inputs, seeds = replayer.tensors(args[:3])
    grads = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, create_graph=args[4])
    if args[4]:
        return replayer.refs(list(grads), OWN_LEAF | replayer.flow(args[:3]))
    return replayer.refs([without_gradient(grad) for grad in grads])
