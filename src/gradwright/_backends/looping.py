"""A model's loop as a Function of its own, for a graph that could otherwise keep its gradient only by unrolling it.

Forward runs the loop. Backward runs it again with gradients on, as checkpointing does, and asks autograd.
"""

from dataclasses import replace
from typing import Any

import torch

from .._findings.finding import Location
from .._ir.builder import Builder, rewritten
from .._ir.effects import is_random, written
from .._ir.facts import name_of, stops_gradient
from .._ir.graph import Aten, Block, Call, Kind, Loop, Node, Value, values_in, walk
from .._ir.passes.aliases import overwritten_inputs
from .._ir.program import Program
from .nested import call_plan, inline_forward, with_gradient

aten = torch.ops.aten
# These would give other answers in the two runs than in eager.
_ASKS_AUTOGRAD = ("requires_grad", "requires_grad_", "grad_enabled", "is_same", "gradients", "backward", "has_grad")


def may_run_twice(block: Block) -> bool:
    """Whether `block` computes the same with and without gradients, and does nothing else."""
    for node in walk(block):
        if written(node) or is_random(node) or node.grad_mode is not None or name_of(node) in _ASKS_AUTOGRAD:
            return False
        if isinstance(node, Call):
            first, *others = node.programs
            if others or first.needs or first.opaque or first.forward_only or overwritten_inputs(first):
                return False
    return True


def _is_float(value: Value) -> bool:
    return value.kind is Kind.TENSOR and (value.dtype is None or value.dtype.is_floating_point)


def _flowing(block: Block) -> set[Value]:
    """The values that may have a gradient if the block's parameters do."""
    found, count = set(filter(_is_float, block.params)), -1
    while count != len(found):
        count = len(found)
        for node in walk(block):
            pairs = [pair for inner in node.blocks for pair in zip(inner.results, node.results, strict=True)]
            if isinstance(node, Loop):
                for sources in (node.args, node.body.results):
                    pairs += [*zip(sources, node.body.params, strict=True), *zip(sources, node.results, strict=True)]
            elif not (node.blocks or stops_gradient(node) or name_of(node).endswith("_like")):
                pairs = [(node.args, result) for result in node.results]
            found.update(
                result
                for sources, result in pairs
                if (_is_float(result) or result.kind is Kind.TENSORS) and found.intersection(values_in(sources))
            )
    return found


def _expanded(node: Node, keeps_gradient: bool) -> list[Node]:
    """What takes the place of `node`, if it is a call."""
    if not isinstance(node, Call):
        return [node]
    out = Builder(node.location, False if keeps_gradient else None)
    results = inline_forward(out, node.programs[0], node)
    if keeps_gradient:
        out.grad_mode = True
        results = with_gradient(out, call_plan(node, 2), list(node.args), results)
    for result, own in zip(results, node.results, strict=False):
        out.add(Aten((result,), [own], node.location, aten.alias.default))
    return out.nodes


def _backward(block: Block, where: Location) -> Block:
    params, grads = [replace(value) for value in block.params], [Value(Kind.TENSOR) for _ in block.results]
    out = Builder(where, True)
    leaves = {
        value: out.aten(aten.requires_grad_.default, out.aten(aten.detach.default, value), True)
        for value in filter(_is_float, params)
    }
    outputs = out.inline(block, [leaves.get(value, value) for value in params])
    out.grad_mode = None
    found = out.prim("pulled_back", tuple(outputs), tuple(leaves.values()), tuple(grads))
    results: dict[Value, Any] = {value: out.prim("get", found, n, kind=Kind.TENSOR) for n, value in enumerate(leaves)}
    backward = Block([*params, *grads], out.nodes, [results.get(value) for value in params])
    return rewritten(backward, lambda node: _expanded(node, True))


def as_program(block: Block, where: Location) -> Program:
    """`block` must be one that `may_run_twice`, with tensors for its results. Raises `Unsupported`."""
    params, out, flowing = [replace(value) for value in block.params], Builder(where), _flowing(block)
    outputs = [out.aten(aten.clone.default, result, None) for result in out.inline(block, params)]
    for output, result in zip(outputs, block.results, strict=True):
        output.dtype, output.shape = result.dtype, result.shape
    return Program(
        "loop",
        where,
        rewritten(Block(params, out.nodes, [*outputs, *params]), lambda node: _expanded(node, False)),
        _backward(block, where),
        differentiable=tuple(result in flowing for result in block.results),
        saved=tuple(value.kind is Kind.TENSOR for value in params),
        tracked=frozenset(index for index, value in enumerate(params) if value.kind is Kind.TENSOR),
        materialize_grads=False,
        nested_call=where,
    )
