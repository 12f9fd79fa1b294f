"""Stands in for capture: a Function becomes a program of the `gradwright_python` operators."""

import functools
from typing import Any

import torch

from ..._capture.function import Captured
from ..._capture.function_recording import Request
from ..._capture.signature import can_require_grad, holes, is_plain
from ..._findings.finding import Location, defined_at
from ..._ir.builder import Builder
from ..._ir.graph import Block, Depends, Kind, Value
from ..._ir.program import Opaque, Program
from ..._objects.trees import leaves
from . import operators
from .calls import NUMBER_DTYPES
from .shapes import Factor
from .survey import Survey, survey

aten = torch.ops.aten


class _Builder(Builder):
    """Builds one block, with the conversions that the operators' arguments need."""

    def __init__(self, params: list[Value], where: Location) -> None:
        super().__init__(where)
        self.result = Block(params, self.nodes)

    def scalar(self, number: Any, dtype: Any, device: Any = None) -> Value:
        return self.aten(aten.scalar_tensor.default, number, dtype, None, device, None)

    def as_tensor(self, value: Value) -> Value:
        """As `calls.as_tensor`."""
        if value.kind is Kind.TENSOR:
            return value
        if value.kind is Kind.INTS:
            return self.prim("from_ints", value, kind=Kind.TENSOR)
        if value.kind in NUMBER_DTYPES:
            return self.scalar(value, NUMBER_DTYPES[value.kind])
        return self.scalar(0, value) if value.kind is Kind.DTYPE else self.scalar(0, None, value)

    def size(self, factor: Factor) -> Value:
        value = self.result.params[factor[0]]
        return value if factor[1] is None else self.prim("size", value, factor[1])


def _forward(request: Request, found: Survey, out: _Builder) -> tuple[Opaque, list[Value]]:
    """Fills in the block. The second result is the residuals."""
    inputs, like = out.result.params, []
    args = tuple(map(out.as_tensor, inputs))
    for example, sizes, source in zip(found.results, found.sizes, found.devices, strict=True):
        device = source if isinstance(source, torch.device) else out.prim("device", inputs[source], kind=Kind.DEVICE)
        shape = tuple(size.of(out.size, functools.partial(out.prim, kind=Kind.INT)) for size in sizes)
        like.append(out.aten(aten.expand.default, out.scalar(0, example.dtype, device), shape, False))
    operands = Block(inputs, list(out.result.nodes), like)
    needs = tuple(index in request.tracked and can_require_grad(e) for index, e in enumerate(request.examples))
    results = out.aten(operators.FORWARD, found.text, tuple(like), args, needs, 0, kind=Kind.TENSORS)
    count = len(found.call.differentiable)
    for position, index in enumerate(found.call.overwritten, count):
        changed = out.prim("get", results, position, kind=Kind.TENSOR)
        out.aten(aten.copy_.default, inputs[index], changed)
    for position in range(count):
        if position in found.dirty:
            output = inputs[found.dirty[position]]
        elif found.views[position]:
            # Taken from one list with the inputs that it views in eager, it counts as their alias in every pass.
            viewed = out.prim("tensors", tuple(inputs[index] for index in found.views[position]), kind=Kind.TENSORS)
            output = out.prim("get", out.prim("concat", results, viewed, kind=Kind.TENSORS), position, kind=Kind.TENSOR)
        else:
            output = out.aten(aten.clone.default, out.prim("get", results, position, kind=Kind.TENSOR), None)
        example = found.results[position]
        output.dtype, output.shape = example.dtype, tuple(example.shape)
        output.depends = Depends.SIZES if all(size.fits for size in found.sizes[position]) else Depends.DATA
        out.result.results.append(output)
    opaque = Opaque(found.text, functools.partial(operators.run, found.call), operands)
    return opaque, [out.prim("get", results, -1, kind=Kind.TENSOR), *args]


def _backward(request: Request, found: Survey, where: Location) -> Block:
    token, *args = (Value(Kind.TENSOR) for _ in range(len(request.examples) + 1))
    grads = [Value(Kind.TENSOR) for _ in found.call.differentiable]
    out = _Builder([token, *args, *grads], where)
    results = out.aten(operators.BACKWARD, found.text, token, tuple(args), tuple(grads), kind=Kind.TENSORS)
    for index, example in enumerate(request.examples):
        flows = index in request.tracked and can_require_grad(example) and index not in found.call.without_gradient
        out.result.results.append(out.prim("get", results, index, kind=Kind.TENSOR) if flows else None)
    return out.result


def as_operator(request: Request) -> Captured:
    """Raises `FunctionRefused`."""
    function, found = request.function, survey(request)
    where, inputs = defined_at(function.forward), []
    for hole in holes(request.template):
        example = request.examples[hole.index]
        inputs.append(Value(hole.kind))
        if hole.kind is Kind.TENSOR:
            inputs[-1].dtype, inputs[-1].shape = example.dtype, tuple(example.shape)
    out = _Builder(inputs, where)
    opaque, residuals = _forward(request, found, out)
    out.result.results += residuals
    notes = (
        f"loading imports {function.__module__}.{function.__qualname__}, so it needs Python and that code, unchanged",
        "the globals and libraries that it uses are those of the loading process",
        "in a .pt2, the shapes of its results follow a guess from the example, which each call checks",
    )
    program = Program(
        function.__name__,
        where,
        out.result,
        _backward(request, found, where),
        found.call.differentiable,
        saved=(True,) * len(residuals),
        tracked=frozenset(request.tracked),
        dirty=frozenset(found.dirty.values()),
        materialize_grads=False,
        notes=notes,
        opaque=opaque,
    )
    # Any of them may be kept for backward, which gets the copy that was made here.
    kept = {position for position, arg in enumerate(request.template) if not all(map(is_plain, leaves(arg)))}
    return Captured(function, request.template, (program,), output_template=found.call.outputs, kept_arguments=kept)
