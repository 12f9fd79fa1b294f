"""Turns a linear backward into code that runs in forward, so that stock operators carry the Function's gradient.

For each differentiable output, that code computes a *term*: a tensor of the output's shape, made from the inputs, that
passes its gradient to them exactly as backward would. The term's values mean nothing. Each format has its own way to
put forward's values into it.

The program must have passed `linearity.gradient_degrees`. Each block made here takes the inputs that are numbered in
`sources`, then the residuals, then the outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..builder import Builder, rewritten
from ..facts import name_of
from ..graph import Aten, Block, If, Kind, Node, Value, values_in
from ..program import Program
from .linear_graph import Add, LinearGraph, Scale, Step, Sum, linear_graph

aten = torch.ops.aten


def sources_of(program: Program) -> list[int]:
    """The inputs that backward gives a gradient."""
    return [index for index, grad in enumerate(program.backward.results) if grad is not None]


def _keeping_last_write(node: Node) -> Iterator[Node]:
    """Where an index repeats, a scatter keeps one value. Transposed twice, it would add them all up."""
    out = Builder(node.location)
    if isinstance(node, Aten):
        name, named, args = name_of(node), node.named, list(node.args)
        by_number = any(index.dtype is not torch.bool for index in values_in(named.get("indices")))
        if name == "scatter" and "src" in named and "reduce" not in named:
            args[3] = out.prim("last_scattered", *args[:4])
        elif name == "index_put" and by_number and named["accumulate"] is False:
            args[2] = out.prim("last_put", *args[:3])
        node = replace(node, args=tuple(args))
    yield from (*out.nodes, node)


def by_autograd(program: Program, sources: Sequence[int]) -> Block:
    """The general way: run backward on dummy gradients, and have autograd transpose that. It returns the terms."""
    out = Builder(program.location)
    inputs, outputs = [Value(Kind.TENSOR) for _ in sources], [Value(Kind.TENSOR) for _ in program.outputs]
    residuals = [replace(param) for param in program.residual_params]
    if program.forward_only:
        ends = [
            out.prim("dead_end", tuple(inputs), o) for o, on in zip(outputs, program.differentiable, strict=True) if on
        ]
        return Block([*inputs, *residuals, *outputs], out.nodes, ends)
    # Backward is linear, so their values don't matter.
    dummies = [out.aten(aten.zeros_like.default, o, memory_format=torch.contiguous_format) for o in outputs]
    flowing = [dummy for dummy, flows in zip(dummies, program.differentiable, strict=True) if flows]
    for dummy in flowing:
        out.aten(aten.requires_grad_.default, dummy)
    grads = out.inline(rewritten(program.backward, _keeping_last_write), [*residuals, *dummies])
    terms = out.prim("transposed", tuple(inputs), tuple(grads[index] for index in sources), tuple(flowing))
    results = [out.prim("get", terms, number, kind=Kind.TENSOR) for number in range(len(flowing))]
    return Block([*inputs, *residuals, *outputs], out.nodes, results)


@dataclass(frozen=True)
class ShortForm:
    """A simple backward that has been transposed in advance, so that forward needn't call the autograd engine."""

    # It returns the one term, and whether that is usable. With mixed dtypes, for one, it isn't.
    block: Block
    # The residuals that autograd may keep for the term's backward.
    kept: frozenset[int]


def _step_sizes(out: Builder, graph: LinearGraph, output: Value) -> tuple[dict[Step, Value], list[Value]]:
    """The sizes of each step's result in backward, and the conditions under which the steps mean what they do here."""
    sizes, conditions = {graph.steps[0]: out.prim("sizes", output)}, []
    for step in graph.steps[1:]:
        if isinstance(step, Scale):
            sizes[step] = sizes[step.source]
            if step.whole is not None:
                conditions.append(out.prim("same_ints", out.prim("sizes", step.whole), sizes[step]))
                continue
            for tensor in step.tensors:
                sizes[step] = out.prim("broadcast_sizes", sizes[step], out.prim("sizes", tensor))
        elif isinstance(step, Add):
            sizes[step] = out.prim("broadcast_sizes", sizes[step.first], sizes[step.second])
        elif isinstance(step, Sum):
            sizes[step] = out.prim("summed_sizes", sizes[step.source], step.dims, step.keepdim)
    return sizes, conditions


def _steps_reversed(out: Builder, graph: LinearGraph, inputs: dict[int, Value], sizes: dict[Step, Value]) -> Value:
    """Applies the transpose of each step, from the last to the first."""
    terms: dict[Step, Value] = {}

    def contribute(step: Step, term: Value) -> None:
        terms[step] = out.aten(aten.add.Tensor, terms[step], term) if step in terms else term

    for index, tensor in inputs.items():
        contribute(graph.results[index], out.prim("expanded", tensor, sizes[graph.results[index]]))
    for step in reversed(graph.steps):
        if step not in terms:
            continue
        term = terms[step]
        if isinstance(step, Scale):
            scaled = out.aten(step.op, *(term if arg is None else arg for arg in step.args))
            contribute(step.source, out.prim("reduced", scaled, sizes[step.source]))
        elif isinstance(step, Add):
            contribute(step.first, out.prim("reduced", term, sizes[step.first]))
            second = out.prim("reduced", term, sizes[step.second])
            contribute(step.second, out.aten(aten.neg.default, second) if step.subtracts else second)
        elif isinstance(step, Sum):
            whole = sizes[step.source]
            if step.is_mean:
                term = out.aten(aten.div.Scalar, term, out.prim("summed_count", whole, step.dims))
            term = out.aten(aten.reshape.default, term, out.prim("summed_sizes", whole, step.dims, True))
            contribute(step.source, out.prim("expanded", term, whole))
    return terms[graph.steps[0]]


def short_form(program: Program, sources: Sequence[int]) -> ShortForm | None:
    """None unless there is one differentiable output, whose gradient backward only scales, masks, adds and sums."""
    graph = None if program.forward_only else linear_graph(program)
    if graph is None or not sources:
        return None
    out, inputs = Builder(program.location), {index: Value(Kind.TENSOR) for index in sources}
    out.nodes += graph.factors.nodes
    # The output stands where its gradient stood, and is asked only for its shape and type.
    output = program.grad_params[program.differentiable.index(True)]
    dtype = out.prim("dtype", output)
    sizes, conditions = _step_sizes(out, graph, output)
    conditions += [out.prim("eq", out.prim("dtype", tensor), dtype) for tensor in inputs.values()]
    applies = conditions[0]
    for condition in conditions[1:]:
        applies = out.prim("and", applies, condition)

    def transposed(inner: Builder) -> list[Any]:
        term = _steps_reversed(inner, graph, inputs, sizes)
        return [term, inner.prim("eq", inner.prim("dtype", term), dtype)]

    results = [Value(Kind.TENSOR), Value(Kind.BOOL)]
    out.add(If((applies,), results, out.where, out.block(transposed), Block(results=[output, False])))
    return ShortForm(Block([*inputs.values(), *graph.factors.params], out.nodes, results), graph.kept)
