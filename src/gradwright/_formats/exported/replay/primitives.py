"""The primitives of the IR, in a trace."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import Kind, Prim, values_in
from ...._ir.primitives import PRIMITIVES
from ...._torch_private.tracing import is_certain
from . import operators, questions
from .attempts import untraceable
from .flow import NEVER, OWN_LEAF
from .gradients import without_gradient
from .memory import Ref
from .numbers import NUMBER_PRIMITIVES, Held, compute, hold

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten
_ITEMS = {"item_float": torch.float64, "item_int": torch.int64, "item_bool": torch.bool}


def run_primitive(tracer: Tracer, node: Prim, args: list[Any]) -> Any:
    name = node.name
    if name in NUMBER_PRIMITIVES:
        if tracer.flags.intersection(values_in(node.args)):
            tracer.flags.update(node.results)
        return compute(name, args)
    if name in questions.QUESTIONS:
        return questions.answer(tracer, node, args)
    if name in _ITEMS:
        return Held(tracer.tensors(args[0], cut=True).reshape(()).to("cpu", _ITEMS[name], copy=True))
    if name in ("from_floats", "from_ints"):
        dtype = torch.float64 if name == "from_floats" else torch.int64
        if any(type(number) not in (int, float, bool) for number in args[0]):
            return tracer.memory.new(torch.stack([hold(number).tensor.to(dtype) for number in args[0]]))
        return tracer.memory.new(torch.tensor(args[0], dtype=dtype))
    if name == "same_ints":
        equal = [compute("eq", pair) for pair in zip(*args, strict=False)]
        return functools.reduce(lambda a, b: compute("and", [a, b]), equal, len(args[0]) == len(args[1]))
    if name == "get" and isinstance(args[1], Held) and node.results[0].kind is Kind.TENSOR:
        stacked = torch.stack(tracer.tensors(args[0]))
        picked = tracer.memory.new(operators.call(aten.select.int, [stacked, 0, args[1]]), tracer.flow(args[0]))
        picked.place.cell.frozen = "an item that a loop takes from a list"
        return picked
    if name == "data":
        return Ref(replace(args[0].place, cut=True, versioned=False))
    if name == "mask_fill_":
        return _mask_fill(tracer, node, *args)
    if name in ("gradients", "backward", "has_grad", "grad_of"):
        return _autograd(tracer, node, args)
    if name in ("expanded", "reduced", "transposed", "last_scattered", "last_put"):
        return _transposing(tracer, name, args)
    if name == "autocast_enabled":
        return False
    is_fact = PRIMITIVES[name].reads is not None and args[0] is not None
    return PRIMITIVES[name].run(*([tracer.memory.at(args[0].place), *args[1:]] if is_fact else args))


def _transposing(tracer: Tracer, name: str, args: list[Any]) -> Any:
    """One of the primitives of a transposed backward, whose results are never overwritten."""
    given = tracer.tensors(args)
    if name in ("expanded", "reduced"):
        have, want = given[0].shape, given[1]
        if len(have) == len(want) and all(is_certain(a == b) for a, b in zip(have, want, strict=True)):
            return args[0]
    if name == "transposed":
        pairs = [(tensor, grad) for tensor, grad in zip(*given[:2], strict=True) if grad is not None]
        given[:2] = [tensor for tensor, _ in pairs], [grad for _, grad in pairs]
    return tracer.refs(PRIMITIVES[name].run(*given), tracer.flow(args))


def _mask_fill(tracer: Tracer, node: Prim, ref: Ref, chosen: Ref, number: Any) -> None:
    seen = tracer.records(node)
    tensor, mask = tracer.tensors([ref, chosen], cut=not seen)
    # A mask stands for the leading dimensions, where broadcasting would take it for the last.
    mask = mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim())) if mask.dim() < tensor.dim() else mask
    tracer.write(node, ref, operators.call(aten.masked_fill.Scalar, [tensor, mask, number]), NEVER, seen=seen)


def _autograd(tracer: Tracer, node: Prim, args: list[Any]) -> Any:
    if node.name != "gradients" or not tracer.autograd_runs:
        advice = "Use torch.autograd.grad in the model's forward, or ship to .pt."
        raise untraceable("it has no .grad and no backward()", node.location, advice)
    outputs, inputs, seeds = tracer.tensors(args[:3])
    grads = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, create_graph=args[4])
    if args[4]:
        return tracer.refs(list(grads), OWN_LEAF | tracer.flow(args[:3]))
    return tracer.refs([without_gradient(grad) for grad in grads])
