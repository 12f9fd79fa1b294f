"""A Function that looks at `needs_input_grad` has several programs, and a graph holds one of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.effects import draws
from ...._ir.graph import Call
from ...._ir.passes.aliases import overwritten_inputs
from ...._ir.passes.variants import covers, only_outputs, same_outputs
from ...._ir.program import Program
from . import questions
from .attempts import unexportable
from .flow import Flow
from .numbers import compute, hold

if TYPE_CHECKING:
    from .calls import CallSite


def _first_that_holds(node: Call, needed: Sequence[bool]) -> Program | None:
    return next((p for p in node.programs if all(needed[index] == flag for index, flag in p.needs)), None)


def choose(node: Call, flows: Sequence[Flow], general: bool) -> Program:
    """The example's program. With `general`, the one with every gradient that may be needed, if that covers it."""
    program = _first_that_holds(node, [flow.in_example for flow in flows])
    widest = _first_that_holds(node, [bool(flow) for flow in flows]) if general else None
    if widest is not None and (program in (None, widest) or covers(widest, program, keep_saved=False)):
        program = widest
    if program is None:
        raise unexportable(f"{node.programs[0].name} was not recorded for these requires_grad flags", node.location)
    return program


def _all(conditions: Sequence[Any]) -> Any:
    return functools.reduce(lambda first, second: compute("and", [first, second]), conditions, True)


def _other_outputs(site: CallSite, other: Program, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """What `other` gives, if it can run beside the graph's own program and take its place."""
    if draws(other.forward) or overwritten_inputs(other) or site.overwritten or other.guards:
        return None
    found = site.evaluate(only_outputs(other), site.inputs)
    is_alike = all(a.dtype is b.dtype and a.shape == b.shape for a, b in zip(found, outputs, strict=True))
    return found if is_alike else None


def follow_flags(site: CallSite, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """`outputs`, for whichever of `args` need a gradient when the graph runs. It raises where it can't follow."""
    replayer, program = site.replayer, site.program
    others = [other for other in site.node.programs if other is not program]
    if not site.node.programs[-1].needs and all(covers(program, other, keep_saved=False) for other in others):
        return outputs

    @functools.cache
    def has(index: int, flag: bool) -> Any:
        flow = replayer.flow(args[index])
        needs = questions.requires_grad(replayer.tensors(args[index]), flow.in_example) if flow else False
        return needs if flag else compute("not", [needs])

    none_so_far: Any = True
    text = f"the same inputs of {program.name} need a gradient as in the example"
    for other in site.node.programs:
        holds = _all([has(index, flag) for index, flag in other.needs])
        applies, none_so_far = _all([none_so_far, holds]), _all([none_so_far, compute("not", [holds])])
        if other is program or applies is False or covers(program, other, keep_saved=False):
            continue
        is_same = same_outputs(program, other)
        if not is_same and (found := _other_outputs(site, other, outputs)) is not None:
            outputs = [torch.where(hold(applies).tensor, a, b) for a, b in zip(found, outputs, strict=True)]
            is_same = True
        if is_same:
            # So only the gradients could differ.
            flowing = [arg for arg, flow in zip(site.args, site.flows, strict=True) if flow]
            applies = _all([applies, questions.any_needs_gradient(flowing, any(f.in_example for f in site.flows))])
        replayer.demand(compute("not", [applies]), text, site.node.location, "Ship to .pt.")
    if none_so_far is not False:
        replayer.demand(compute("not", [none_so_far]), text, site.node.location, "Ship to .pt.")
    return outputs
