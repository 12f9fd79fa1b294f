"""Splits a simple backward into its factors and the linear steps that the gradient goes through.

The steps are scalings, masks, sums and differences. Each has a stock operator whose derivative is that very step. So
they can be applied to the inputs from the last to the first, and autograd then computes the gradient as backward would.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ..._torch_private.operators import Overload, schema
from ..effects import draws, written
from ..facts import data_read_by, makes_zeros, name_of
from ..graph import Aten, Block, Kind, Node, Prim, Value, used_in, uses, values_in, walk
from ..program import Program
from .aliases import Aliases

aten = torch.ops.aten


@dataclass(eq=False)
class Step:
    """One linear operation on the gradient. An instance of this class itself stands for the incoming gradient."""


@dataclass(eq=False)
class Scale(Step):
    """A step that scales or masks each element: `op(*args)`, where None stands for `source`."""

    source: Step
    op: Overload
    args: tuple[Any, ...]
    # A mask that means this only if it has the shape of `source`.
    whole: Value | None = None

    @property
    def tensors(self) -> list[Value]:
        return [value for value in values_in(self.args) if value.kind is Kind.TENSOR]


@dataclass(eq=False)
class Add(Step):
    first: Step
    second: Step
    subtracts: bool


@dataclass(eq=False)
class Sum(Step):
    source: Step
    # None at all stands for every dimension.
    dims: tuple[int, ...]
    keepdim: bool
    is_mean: bool


@dataclass(frozen=True)
class LinearGraph:
    """A backward as linear steps, and the code that computes their factors."""

    # The rest of backward.
    factors: Block
    # Each comes after its sources. The first is the incoming gradient.
    steps: list[Step]
    # By the index of the input whose gradient it is.
    results: dict[int, Step]
    # The residuals that a factor may share memory with.
    kept: frozenset[int]


def _scale(node: Aten | Prim, linear: Value, source: Step, zeros: set[Value]) -> Scale | None:
    name, args = name_of(node), tuple(None if arg is linear else arg for arg in node.args)

    def is_zero(arg: Any) -> bool:
        return arg in zeros if isinstance(arg, Value) else arg == 0

    if name == "mask_fill" and args[0] is None and is_zero(args[2]):
        return Scale(source, aten.masked_fill.Scalar, args, whole=args[1])
    scales = (name, len(args)) in (("mul", 2), ("neg", 1)) or ((name, len(args)) == ("div", 2) and args[0] is None)
    masks = name == "masked_fill" and args[0] is None and is_zero(args[2])
    chooses = name == "where" and len(args) == 3 and args[0] is not None and any(map(is_zero, args[1:]))
    if not isinstance(node, Aten) or not (scales or masks or chooses):
        return None
    return Scale(source, getattr(getattr(aten, name), schema(node.op).overload or "default"), args)


def _step(node: Node, linear: list[Value], steps: dict[Value, Step], zeros: set[Value]) -> Step | None:
    if not isinstance(node, Aten | Prim):
        return None
    name, sources = name_of(node), [steps[value] for value in linear]
    if len(linear) > 1:
        adds = name in ("add", "sub") and node.args == (*linear, 1) and len(linear) == 2
        return Add(sources[0], sources[1], name == "sub") if adds else None
    if name == "clone":
        return sources[0]
    if isinstance(node, Aten) and name in ("sum", "mean"):
        dims, keepdim = node.named.get("dim") or (), node.named.get("keepdim", False)
        is_plain = node.named["dtype"] is None and not any(values_in((dims, keepdim)))
        return Sum(sources[0], dims, keepdim, name == "mean") if is_plain else None
    return _scale(node, linear[0], sources[0], zeros)


def linear_graph(program: Program) -> LinearGraph | None:
    """None unless the Function has one differentiable output, and its gradient goes through such steps only."""
    backward, aliases = program.backward, Aliases(program.backward)
    grads = [grad for grad, flows in zip(program.grad_params, program.differentiable, strict=True) if flows]
    # The gradients of the other outputs are zeros, for which no output can stand.
    others = set(program.grad_params) - set(grads)
    if len(grads) != 1 or draws(backward) or others.intersection(used_in(backward)):
        return None
    # An in-place operator changes which step a value stands for.
    current = {grads[0]: Step()}
    steps, zeros, rest, factors = [*current.values()], set[Value](), [], list[Value]()
    for node in backward.nodes:
        linear = [value for value in uses(node) if value in current]
        # The output has the shape and type of its gradient, and can answer for it.
        asks_only = linear == grads and not node.blocks and grads[0] not in (*data_read_by(node), *written(node))
        if not linear or asks_only:
            # The steps are applied last, so their factors must stay as they were.
            if any(aliases.overlap(value, factors) for inner in walk(Block([], [node])) for value in written(inner)):
                return None
            rest.append(node)
            zeros.update(value for value in node.results if makes_zeros(node) and not aliases.is_written(value))
            continue
        step = _step(node, linear, current, zeros)
        if step is None or written(node) not in ([], linear[:1]):
            return None
        current[(node.results or linear)[0]] = step
        if step not in steps:
            steps.append(step)
        factors += step.tensors if isinstance(step, Scale) else []
    results = {index: result for index, result in enumerate(backward.results) if result is not None}
    if not results or any(result not in current for result in results.values()):
        return None
    kept = frozenset(index for index, param in enumerate(program.residual_params) if aliases.overlap(param, factors))
    return LinearGraph(Block(backward.params, rest), steps, {i: current[value] for i, value in results.items()}, kept)
