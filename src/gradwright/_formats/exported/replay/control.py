"""Branches in an exported graph. Loops are in `loops.py`.

| The condition depends on | No gradient passes through | A gradient does |
|---|---|---|
| Sizes, in a branch | As in the example, guarded | The same |
| Sizes, in a loop | `while_loop` | Unrolled, guarded |
| Values, in a branch | `cond` | Both sides run, and `where` picks |
| Values, in a loop | `while_loop` | Refused |

The derivatives of `cond` and `while_loop` are traced anew at each call, and differ from eager's. A loop with a gradient
stays a loop only if it has been made a native operator before it gets here.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ...._findings.errors import GradwrightError
from ...._findings.finding import Location
from ...._ir.counting import count_of
from ...._ir.effects import is_random
from ...._ir.facts import is_elementwise, name_of
from ...._ir.graph import Aten, Block, Call, Depends, If, Kind, Loop, Node, Prim, free_values, values_in, walk
from ...._torch_private import tracing as private
from . import sized
from .attempts import unexportable
from .draws import WITH_DRAWS, SharedDraws
from .enclosure import (
    Enclosure,
    as_tensor,
    check_alike,
    check_unshared,
    dense,
    from_tensor,
    inner_nodes,
    is_decided,
    is_shared,
    passes_gradient,
)
from .flow import NEVER
from .gradients import without_gradient
from .memory import Cell, Content, parts_of
from .numbers import Held, compute, hold, is_symbolic
from .tensors import LOOKUPS

if TYPE_CHECKING:
    from .replayer import Replayer

# These raise on some values, so they can't run on the side that eager doesn't take.
_PARTIAL: tuple[str, ...] = ("index", "scatter", "take", "put", "embedding", "one_hot", "masked_scatter")
_PARTIAL += ("nll_loss", "cross_entropy", "binary_cross_entropy", "linalg_", "cholesky", "inverse", "bincount")
_TOTAL = ("linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot", "linalg_matmul", "linalg_multi_dot")


@dataclass(frozen=True)
class SideWithoutGradient:
    """A side of a branch on which eager gives no gradient to the sources in `missed`, and the graph gives zeros."""

    taken: Held
    missed: int
    location: Location


def _cond(replayer: Replayer, node: If, condition: Held) -> list[Any]:
    enclosure, count = Enclosure(replayer, node), len(node.results)
    size = len(enclosure.cells)
    sides = [enclosure.trace(block) for block in node.blocks]
    check_alike(node, sides[0][2], sides[1][2])
    changed = [cell for cell in enclosure.cells if any(cell in cells for _, cells, _ in sides)]
    kept = [*range(count), *(count + enclosure.cells.index(cell) for cell in changed)]

    def side(graph: Any) -> Any:
        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            returned = graph(*inputs[:size], *enclosure.unpacked(inputs[size:]))
            return tuple(dense(returned[index]) for index in kept)

        return run

    inputs = [*map(dense, enclosure.contents), *enclosure.packed()]
    results = private.branch(condition.tensor, side(sides[0][0]), side(sides[1][0]), inputs)
    enclosure.store(changed, results[count:])
    return [from_tensor(replayer, v, tensor, NEVER) for v, tensor in zip(node.results, results, strict=False)]


def _is_partial(node: Aten) -> bool:
    if node.name in LOOKUPS or node.name in _TOTAL:
        return False
    if node.name in ("index_put", "index_put_"):
        return any(index.dtype is not torch.bool for index in values_in(node.args[1]))
    return node.name.startswith(_PARTIAL)


def _may_move(node: Node) -> bool:
    """Whether an integer from the data may say where `node` reads or writes."""
    has_integer = any(value.kind is Kind.INT and value.depends is Depends.DATA for value in values_in(node.args))
    return has_integer and isinstance(node, Aten) and not is_elementwise(node)


def _is_counted_by_sizes(node: Loop) -> bool:
    counter = count_of(node)
    return counter is not None and all(value.depends < Depends.DATA for value in values_in(counter.stop))


def _may_run_anyway(block: Block) -> bool:
    for node in walk(block):
        if (is_random(node) and name_of(node) not in WITH_DRAWS) or (isinstance(node, Aten) and _is_partial(node)):
            return False
        if isinstance(node, Loop) and not _is_counted_by_sizes(node):
            return False
        if isinstance(node, Call) and not all(_may_run_anyway(program.forward) for program in node.programs):
            return False
    return True


def _both_sides(replayer: Replayer, node: If, condition: Held) -> list[Any]:
    if not all(map(_may_run_anyway, node.blocks)):
        raise unexportable(
            "a gradient passes through it, and one side could fail or draw random numbers", node.location
        )
    cells = [
        part for part in parts_of([replayer.values[value] for value in free_values(node)]) if isinstance(part, Cell)
    ]
    sides, changed, draws = [], {}, SharedDraws(node, replayer.draw)
    for block, taken in zip(node.blocks, (condition, compute("not", [condition])), strict=True):
        both = taken if replayer.taken is None else compute("and", [replayer.taken, taken])
        inner = replace(replayer, memory=replayer.memory.fork(), values=dict(replayer.values), taken=both, nested=True)
        inner.draw = draws.first if block is node.then else draws.second
        for cell in dict.fromkeys(cells):
            tensor, flow = replayer.memory.contents[cell]
            # The side not taken gets zeros as its gradient, and may make NaN of them.
            if replayer.matters(flow):
                inner.memory.contents[cell] = Content(torch.where(taken.tensor, tensor, without_gradient(tensor)), flow)
        before = inner.memory.fork()
        sides.append((inner, inner.block(block)))
        changed.update(dict.fromkeys(inner.memory.changed(before)))
    draws.finish()
    for index, pair in enumerate(zip(sides[0][1], sides[1][1], strict=True)):
        # A flag beside it says whether a tensor is there. In a `vjp`, a gradient of None becomes zeros.
        if pair.count(None) == 1:
            if replayer.transposes:
                raise unexportable("whether a gradient is None depends on values", node.location)
            (inner, results), (other, theirs) = sides if pair[0] is None else sides[::-1]
            results[index] = inner.memory.new(torch.zeros_like(other.tensors(theirs[index])))
    tensors = [
        [*(as_tensor(inner, node, result) for result in results), *map(inner.memory.values, changed)]
        for inner, results in sides
    ]
    check_alike(node, *tensors)
    picked = iter([torch.where(condition.tensor, a, b) for a, b in zip(*tensors, strict=True)])
    each = [[*map(inner.flow, results), *(inner.memory.contents[c].flow for c in changed)] for inner, results in sides]
    flows = [first.either(second) for first, second in zip(*each, strict=True)]
    for (inner, _), own in zip(sides, each, strict=True):
        missed = functools.reduce(
            operator.or_, (both.reach & ~one.reach for both, one in zip(flows, own, strict=True)), 0
        )
        assert inner.taken is not None
        replayer.sides_without_gradient.append(SideWithoutGradient(inner.taken, missed, node.location))
    merged = [
        from_tensor(replayer, value, next(picked), flow) for value, flow in zip(node.results, flows, strict=False)
    ]
    for cell, flow in zip(changed, flows[len(merged) :], strict=True):
        replayer.memory.contents[cell] = Content(next(picked), flow)
    return _with_known_numbers(condition, merged, sides[0][1], sides[1][1])


def _with_known_numbers(condition: Held, merged: list[Any], then: list[Any], orelse: list[Any]) -> list[Any]:
    """A number that a branch gives keeps its example, and stays a constant if both sides agree on it."""
    for index, (a, b) in enumerate(zip(then, orelse, strict=True)):
        if type(a) in (bool, int) and type(a) is type(b) and a == b:
            merged[index] = a
        elif isinstance(merged[index], Held) and condition.example is not None:
            own = a if condition.example else b
            merged[index] = Held(merged[index].tensor, own.example if type(own) is Held else private.example_of(own))
    return merged


def _is_open(condition: Any) -> bool:
    return isinstance(condition, Held) or (is_symbolic(condition) and private.example_of(condition) is None)


def branch(replayer: Replayer, node: If, condition: Any) -> list[Any]:
    if type(condition) is torch.SymBool and not (_is_open(condition) or is_decided(condition)):
        if (flags := sized.joined_flags(replayer, node, condition)) is not None:
            return flags
        pad = sized.padding_in(node)
        if pad and not is_shared(replayer, node) and (padded := sized.always_padded(replayer, node, pad, condition)):
            return padded
    if not _is_open(condition) or replayer.is_fixed(node):
        text = node.text.replace("{", "{{").replace("}", "}}") + " is {}"
        return replayer.block(node.then if replayer.fix(condition, node, text) else node.orelse)
    held = hold(condition)
    try:
        check_unshared(replayer, node)
        # `cond` must return something, and a branch that only checks is cheap.
        only_checks = not node.results and all(map(_may_run_anyway, node.blocks))
        only_checks &= not any(_may_move(inner) or is_random(inner) for inner in inner_nodes(node))
        optional = any(isinstance(inner, Prim) and inner.name == "absent" for inner in inner_nodes(node))
        is_flag = node.args[0] in replayer.flags
        only_numbers = all(isinstance(inner, Prim | If) for inner in inner_nodes(node))
        only_numbers &= all(value.kind is not Kind.TENSOR for value in node.results)
        both = is_flag or only_checks or only_numbers or optional or replayer.taken is not None
        replayer.flags.update(node.results if is_flag and only_numbers else ())
        return (_both_sides if both or passes_gradient(replayer, node, ()) else _cond)(replayer, node, held)
    except GradwrightError:
        if held.example is not None:
            replayer.give_up(node)
        raise
