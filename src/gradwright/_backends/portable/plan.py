"""Decides whether stock operators can carry a Function's gradient, and what that takes.

A file runs forward with no gradient. It then runs the transpose of backward (`_ir/passes/transpose.py`), which gives
a term whose gradient is the Function's, and puts forward's values into that term. This works for any backward that is
linear in its gradient, and does no more than compute.
"""

import enum
from dataclasses import dataclass, replace

import torch

from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._findings.finding import Location
from ..._ir.builder import rewritten
from ..._ir.effects import is_random, written
from ..._ir.facts import asks_metadata, is_elementwise, runs_autograd, stops_gradient
from ..._ir.graph import Aten, Block, Guard, Kind, Node, Prim, Value, uses, walk
from ..._ir.passes.aliases import Aliases
from ..._ir.passes.dead_code import prune_program
from ..._ir.passes.linearity import Nonlinear, gradient_degrees
from ..._ir.program import Program


class Higher(enum.Enum):
    """What becomes of a second derivative."""

    EXACT = "exact"
    RAISES = "raises"
    # An elementwise Function of one tensor gets a quadratic term.
    SECOND = "second"


def higher_assumptions(higher: Higher, stopper: str) -> list[str]:
    """What a file says about it. `stopper` is the operator without a derivative that the format uses to raise."""
    if higher is Higher.RAISES:
        return [f"second derivatives raise an error about {stopper}; ship with order=2 to get them"]
    if higher is Higher.SECOND:
        return ["third derivatives, and an incoming gradient that isn't finite, raise an error about linalg_eigh"]
    return []


@dataclass(frozen=True)
class Plan:
    """A program that stock operators can carry, with what a format must add to keep it exact."""

    program: Program
    # Residuals that share memory with an input or output, and must be copied in case that is overwritten later.
    copied: frozenset[int]
    # Each saved residual with an input or output that it may be. Overwriting that must make backward raise.
    watched: tuple[tuple[Value, Value], ...]
    # The inputs that backward reads, so that a second derivative by one of them must raise too.
    read_inputs: tuple[int, ...]
    higher: Higher
    # Whether it has a copy where eager has the tensor itself, and would compute with any new values in that.
    misses_writes: bool


def _refusal(program: Program, reason: str, where: Location | None) -> Unsupported:
    return Unsupported(
        codes.NOT_PORTABLE(f"stock operators can't carry {program.name}: {reason}", where or program.location)
    )


def _first_write(block: Block) -> Node | None:
    aliases = Aliases(block)
    return next((n for n in walk(block) if any(aliases.overlap(value, block.params) for value in written(n))), None)


def _cuts_gradient(node: Node) -> bool:
    return node.grad_mode is False or stops_gradient(node)


def _without_cut(node: Node) -> list[Node]:
    """The transposition must see through `detach` and `no_grad`, which only concern second derivatives."""
    if stops_gradient(node):
        return [Aten(node.args, node.results, node.location, torch.ops.aten.alias.default)]
    return [replace(node, grad_mode=None)]


def _is_elementwise(block: Block, sources: list[Value]) -> bool:
    """Whether each element that is computed from `sources` depends on their matching elements only."""
    derived = set(sources)
    for node in block.nodes:
        if not derived.intersection(uses(node)) or asks_metadata(node):
            continue
        if not is_elementwise(node):
            return False
        derived.update(node.results, written(node))
    aliases = Aliases(block)
    return not any(aliases.overlap(v, [w for w in derived if w is not v]) for n in block.nodes for v in written(n))


def _higher(program: Program, sources: list[int], order: int) -> Higher:
    """`sources` are the residuals through which eager's second derivative flows."""
    cut = program.once_differentiable or program.nested_call or any(map(_cuts_gradient, walk(program.backward)))
    if not sources and not cut:
        return Higher.EXACT
    if order == 1:
        return Higher.RAISES
    flowing = [program.inputs[i] for i, grad in enumerate(program.backward.results) if grad is not None]
    outputs = [output for output, flows in zip(program.outputs, program.differentiable, strict=True) if flows]
    simple = order == 2 and not cut and len(flowing) == len(outputs) == 1 and flowing[0].shape == outputs[0].shape
    if simple and all(program.residuals[i] in flowing + outputs for i in sources):
        params = [program.residual_params[i] for i in sources] + program.grad_params
        if _is_elementwise(program.backward, params):
            return Higher.SECOND
    raise _refusal(
        program, f"a derivative of order {order} is exact only for an elementwise Function of one tensor", None
    )


def _check(program: Program) -> None:
    if inner := next(filter(runs_autograd, walk(program.backward)), None):
        raise _refusal(program, "backward uses autograd", inner.location)
    if drawing := next(filter(is_random, walk(program.backward)), None):
        raise _refusal(program, "backward draws random numbers, which would be drawn in forward", drawing.location)
    for block, what in (
        (program.forward, "forward overwrites an input"),
        (program.backward, "backward overwrites its gradient or a saved tensor"),
    ):
        if node := _first_write(block):
            raise _refusal(program, what, node.location)
    if program.dirty:
        raise _refusal(program, "it marks an input dirty", None)
    for node in (*walk(program.forward), *walk(program.backward)):
        if isinstance(node, Prim) and node.name in ("requires_grad", "grad_enabled", "is_present", "is_same"):
            raise _refusal(program, "it asks about a tensor's identity or the state of autograd", node.location)
        if isinstance(node, Aten) and node.op is torch.ops.aten.view.dtype:
            raise _refusal(program, "TorchScript has no view(dtype)", node.location)
    if any(value.dtype and value.dtype.is_complex for value in program.inputs + program.outputs):
        raise _refusal(program, "it works on complex numbers", None)
    try:
        gradient_degrees(program)
    except Nonlinear as error:
        raise _refusal(
            program, "backward isn't linear in its gradient", error.node.location if error.node else None
        ) from None


def always_raises(program: Program) -> bool:
    """Whether the user's own backward does."""
    raises = any(isinstance(node, Guard) and node.args[0] is False for node in program.backward.nodes)
    return raises and not program.forward_only


def plan(program: Program, order: int) -> Plan:
    """Raises `Unsupported` if the result would not be exact up to `order`."""
    versions, shared = Aliases(program.forward, versions=True), program.inputs + program.outputs
    # Of what was saved, only a tensor that others have too can be overwritten. That matters even if it isn't read.
    pairs = zip(program.residuals, program.saved, strict=True)
    program = prune_program(replace(program, saved=tuple(on and versions.overlap(v, shared) for v, on in pairs)))
    _check(program)
    aliases = Aliases(program.forward)
    read = {value for node in walk(program.backward) if not asks_metadata(node) for value in uses(node)}
    copied = [
        index
        for index, (value, param) in enumerate(zip(program.residuals, program.residual_params, strict=True))
        if value.kind in (Kind.TENSOR, Kind.TENSORS) and param in read and aliases.overlap(value, shared)
    ]
    if any(program.residuals[index].kind is Kind.TENSORS for index in copied):
        raise _refusal(program, "it keeps a list of views for backward", None)
    sources = [index for index in copied if getattr(program.residuals[index].dtype, "is_floating_point", False)]
    saved = [value for value, on in zip(program.residuals, program.saved, strict=True) if on]
    is_kept = any(not program.saved[index] for index in copied)
    is_view = any(aliases.overlap(output, program.inputs) for output in program.outputs)
    return Plan(
        replace(program, backward=rewritten(program.backward, _without_cut)),
        frozenset(copied),
        tuple((value, other) for value in saved for other in dict.fromkeys(shared) if versions.overlap(value, [other])),
        tuple(i for i, v in enumerate(program.inputs) if aliases.overlap(v, [program.residuals[s] for s in sources])),
        _higher(program, sources, order),
        is_kept or is_view,
    )
