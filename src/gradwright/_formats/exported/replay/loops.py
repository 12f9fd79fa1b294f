"""Loops in an exported graph. `control.py` says which form each gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.counting import appended_by, count_of, without_appends
from ...._ir.graph import Aten, Block, Call, Loop, Value, walk
from ...._objects.trees import leaves
from ...._torch_private import tracing as private
from .attempts import Retry, unexportable
from .enclosure import (
    Enclosure,
    as_tensor,
    check_alike,
    check_unshared,
    dense,
    from_tensor,
    is_decided,
    passes_gradient,
)
from .flow import NEVER
from .numbers import Held, compute, hold
from .rows import Rows

if TYPE_CHECKING:
    from .replayer import Replayer

# The most tensor operations that one loop may unroll into. Exporting that many takes minutes.
MAX_UNROLLED = 20_000


def _while(replayer: Replayer, node: Loop, first: Sequence[Any], appended: dict[int, Value]) -> list[Any]:
    """Each list in `appended` is carried as a tensor with a row for each iteration."""
    check_unshared(replayer, node)
    kept = [position for position in range(len(first)) if position not in appended]
    start = [dense(as_tensor(replayer, node, first[position])) for position in kept]
    params, results = ([values[position] for position in kept] for values in (node.body.params, node.body.results))
    enclosure, count, lists = Enclosure(replayer, node), len(start), len(appended)
    nodes = without_appends(node.body, appended)
    graph, changed, returned = enclosure.trace(Block(params, nodes, [*results, *appended.values()]), start)
    check_alike(node, [*start, *enclosure.contents], [*returned[:count], *returned[count + lists :]])
    moving = [enclosure.cells.index(cell) for cell in changed]
    steady = [index for index in range(len(enclosure.cells)) if index not in moving]
    tables: list[torch.Tensor] = []
    if appended and (counter := count_of(node)) is not None:
        row, done, stop = kept.index(counter.position), first[counter.position], replayer.read(counter.stop)
        replayer.require(compute("gt", [stop, 0]), "stack expects a non-empty TensorList")
        tables = [torch.zeros((stop - done, *item.shape), dtype=item.dtype) for item in returned[count : count + lists]]

    def body(*inputs: Any) -> tuple[torch.Tensor, ...]:
        contents = dict(zip([*moving, *steady], inputs[count + lists :], strict=False))
        rest = enclosure.unpacked(inputs[count + lists + len(contents) :])
        found = graph(*inputs[:count], *map(contents.get, sorted(contents)), *rest)
        filled = [
            inputs[index].index_put([(inputs[row] - done).reshape(1)], found[index].unsqueeze(0))
            for index in range(count, count + lists)
        ]
        return tuple(map(dense, (*found[:count], *filled, *(found[count + lists + index] for index in moving))))

    carried = [*start, *tables, *(dense(enclosure.contents[index]) for index in moving)]
    others = [*(dense(enclosure.contents[index]) for index in steady), *enclosure.packed()]
    last = private.loop(lambda running, *_: running.clone(), body, carried, others)
    enclosure.store(changed, last[count + lists :])
    after = {p: from_tensor(replayer, node.results[p], tensor, NEVER) for p, tensor in zip(kept, last, strict=False)}
    for position, table in zip(appended, last[count:], strict=False):
        earlier = [item.unsqueeze(0) for item in replayer.tensors(first[position])]
        after[position] = Rows(replayer.memory.new(torch.cat([*earlier, table]), NEVER))
    return [after[position] for position in range(len(first))]


def _lists_filled_by(replayer: Replayer, node: Loop, carried: list[Any]) -> dict[int, Value] | None:
    """None if the loop can't stay a loop."""
    if replayer.is_fixed(node) or None in leaves(carried) or passes_gradient(replayer, node, carried):
        return None
    appended, counter = appended_by(node, replayer.root), count_of(node)
    if appended is None or sum(type(value) is list for value in carried) != len(appended):
        return None
    has_size = (
        counter is not None
        and type(carried[counter.position]) is int
        and not isinstance(replayer.read(counter.stop), Held)
    )
    return appended if has_size or not appended else None


def loop(replayer: Replayer, node: Loop, carried: list[Any]) -> list[Any]:
    counter, place = count_of(node), (Loop, node.location)
    stop = None if counter is None else replayer.read(counter.stop)
    length = stop.example if isinstance(stop, Held) else private.example_of(stop)
    size = (length or 0) * sum(isinstance(inner, Aten | Call) for inner in walk(node.body))
    count, fixed = 0, False
    while True:
        is_open = not is_decided(carried[0])
        may_stay = (is_open or size > MAX_UNROLLED) and (count > 0 or place not in replayer.notes.peeled)
        if may_stay and (appended := _lists_filled_by(replayer, node, carried)) is not None:
            try:
                return _while(replayer, node, carried, appended)
            except Exception:
                if hold(carried[0]).example is not None and place not in replayer.notes.peeled:
                    # The first iteration may give the state its shape.
                    replayer.notes.peeled.add(place)
                    raise Retry from None
                if hold(carried[0]).example is not None:
                    replayer.give_up(node)
                raise
        if may_stay and size > MAX_UNROLLED:
            reason = f"this loop runs {length:,} times, and would unroll into more than {MAX_UNROLLED:,} operations"
            raise unexportable(
                reason, node.location, "Ship one step with `state=`, or ship to .pt, which keeps the loop."
            )
        fixed |= is_open and may_stay
        if not replayer.fix(carried[0], node, "this loop goes on: {}" if isinstance(carried[0], Held) else ""):
            break
        carried, count = replayer.block(node.body, carried), count + 1
    if fixed:
        way_out = '; backend="native" may keep it a loop' if replayer.differentiable else ""
        replayer.assume(f"this loop runs {count if length is None else length} times{way_out}", node)
    return carried
