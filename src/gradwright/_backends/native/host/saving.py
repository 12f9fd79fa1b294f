"""Rewrites a program to keep less for backward than the Function does.

- A mask is kept as bits.
- A tensor that backward only makes masks of is replaced by those masks. No derivative flows through a comparison, so
  none of any order is lost.

Whoever holds an input can change it through `.data`, and eager's backward sees that. So the masks of an input are
postponed: the runtime makes them once nobody else holds it, or else in backward.
"""

import enum
import math
from dataclasses import dataclass, replace

import torch

from ...._ir.builder import Builder
from ...._ir.facts import asks_shape_or_type, name_of, runs_autograd
from ...._ir.graph import Block, Kind, Node, Prim, Value, used_in, uses, walk
from ...._ir.passes.aliases import Aliases, overwritten_inputs
from ...._ir.passes.dead_code import prune
from ...._ir.program import Program
from ..fusion.elementwise import Step, as_step

MAX_MASKS = 2


class Keep(enum.Enum):
    whole = enum.auto()
    bits = enum.auto()


@dataclass(frozen=True)
class Postponed:
    """The masks of one saved input, and the facts about it that backward reads."""

    input: int
    # From that input and some numbers, all of them values of forward.
    block: Block
    # Backward's name for each result of `block`.
    params: list[Value]


@dataclass(frozen=True)
class Lean:
    program: Program
    # Per residual.
    keep: tuple[Keep, ...]
    postponed: Postponed | None

    @property
    def forward(self) -> Block:
        """The program's own, which also returns what the postponed block takes."""
        block = self.program.forward
        return prune(replace(block, results=block.results + (self.postponed.block.params if self.postponed else [])))

    @property
    def backward(self) -> Block:
        """The program's own, which takes what the postponed block returns between its residuals and its gradients."""
        program, late = self.program, self.postponed.params if self.postponed else []
        return prune(replace(program.backward, params=program.residual_params + late + program.grad_params))


@dataclass(eq=False)
class _Residual:
    value: Value
    param: Value
    saved: bool
    keep: Keep = Keep.whole


def _is_about_numbers(node: Node) -> bool:
    """Whether it is arithmetic that gives the same at any time, and never raises."""
    return isinstance(node, Prim) and node.name in ("add", "sub", "neg", "abs", "float", "min", "max")


def _is_pure(step: Step | None, aliases: Aliases) -> bool:
    return step is not None and not step.passes_through and not aliases.is_written(step.target)


def _needed_for(nodes: list[Node], values: list[Value]) -> list[Node]:
    return prune(Block([], nodes, values)).nodes


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.forward, self.backward = list(program.forward.nodes), list(program.backward.nodes)
        columns = zip(program.residuals, program.residual_params, program.saved, strict=True)
        self.residuals = [_Residual(*column) for column in columns]
        self.in_forward, self.in_backward = Aliases(program.forward), Aliases(program.backward)
        self.postponed: Postponed | None = None
        self.changed = False

    def is_private(self, residual: _Residual) -> bool:
        """Whether nothing but backward's reads can reach it."""
        others = [*self.program.inputs, *self.program.outputs, *(r.value for r in self.residuals if r is not residual)]
        return not self.in_forward.overlap(residual.value, others) and not self.in_backward.is_written(residual.param)

    def is_saved_input(self, residual: _Residual) -> bool:
        value = residual.value
        is_input = residual.saved and value in self.program.inputs
        return is_input and not self.in_forward.overlap(value, self.program.outputs)

    def reduce_to_masks(self, residual: _Residual) -> None:
        is_input = self.postponed is None and self.is_saved_input(residual)
        if residual.value.kind is not Kind.TENSOR or residual.value.dtype is torch.bool:
            return
        if not (is_input or self.is_private(residual)) or sum(r.value is residual.value for r in self.residuals) > 1:
            return
        # What backward computes from this tensor and from numbers alone, and what of that comes from the tensor.
        renamed = {r.param: r.value for r in self.residuals if r is residual or r.value.kind is Kind.FLOAT}
        known, derived, early = set(renamed), {residual.param}, []
        for node in self.backward:
            if not known.issuperset(uses(node)):
                continue
            is_step = _is_pure(as_step(node), self.in_backward) and not any(
                value.dtype is torch.bool for value in uses(node) if node.results[0].dtype is not torch.bool
            )
            if is_step or asks_shape_or_type(node) or _is_about_numbers(node):
                early.append(node)
                known.update(node.results)
                derived.update(node.results if derived.intersection(uses(node)) else ())
        rest = [node for node in self.backward if derived.isdisjoint(node.results)]
        read = dict.fromkeys(v for v in used_in(Block([], rest, self.program.backward.results)) if v in derived)
        masks = [value for value in read if value.kind is Kind.TENSOR]
        if not 0 < len(masks) <= MAX_MASKS or any(mask.dtype is not torch.bool for mask in masks):
            return
        copies = Builder(self.program.location)
        copies.copy(_needed_for(early, list(read)), renamed)
        if is_input:
            numbers = [r.value for r in self.residuals if r.value.kind is Kind.FLOAT]
            block = Block([residual.value, *dict.fromkeys(numbers)], copies.nodes, [renamed[value] for value in read])
            self.postponed = Postponed(self.program.inputs.index(residual.value), block, list(read))
        else:
            self.forward += copies.nodes
            self.residuals += [_Residual(renamed[v], v, residual.saved and v in masks) for v in read]
        self.backward = rest
        self.residuals.remove(residual)
        self.changed = True

    def result(self) -> Lean | None:
        program = self.program
        for residual in self.residuals:
            if residual.value.dtype is torch.bool and residual.value.shape and self.is_private(residual):
                residual.keep = Keep.bits
        keep = tuple(residual.keep for residual in self.residuals)
        if self.changed:
            results = program.outputs + [residual.value for residual in self.residuals]
            params = [residual.param for residual in self.residuals] + program.grad_params
            program = replace(
                program,
                forward=Block(program.inputs, self.forward, results),
                backward=Block(params, self.backward, program.backward.results),
                saved=tuple(residual.saved for residual in self.residuals),
            )
        return Lean(program, keep, self.postponed) if self.changed or Keep.bits in keep else None


def lean(program: Program) -> Lean | None:
    """None if there is nothing to gain. If only the way of keeping differs, the result has `program` itself."""
    # A Function that backward calls may give a comparison a derivative.
    if program.nested_call:
        return None
    rewriter = _Rewriter(program)
    # Such a Function may look at the graph of a tensor, or change one that was saved.
    nodes = (*walk(program.forward), *walk(program.backward))
    asks = any(runs_autograd(node) or name_of(node) == "requires_grad" for node in nodes)
    if overwritten_inputs(program) or asks or any(map(rewriter.in_backward.is_written, program.residual_params)):
        return None
    # Only one input is postponed, so the largest comes first.
    for residual in sorted(rewriter.residuals, key=lambda residual: -math.prod(residual.value.shape)):
        rewriter.reduce_to_masks(residual)
    return rewriter.result()
