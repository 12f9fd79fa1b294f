"""Finds the staged loops that a kernel can hold: those whose trips are elementwise, on slices and on carried tensors.

A kernel takes one tile through every trip before it starts on the next, so the state stays in the cache.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...._ir.effects import has_effect, written
from ...._ir.facts import asks_shape_or_type
from ...._ir.graph import Aten, Block, Guard, Kind, Loop, Node, Prim, Value, uses, walk
from ...._ir.passes.aliases import Aliases
from .elementwise import Step, as_step

# A primitive that takes an index for each slice, and then the trip's numbers.
NOTE_TRIP = "note_trip"
_HOLDERS = (Kind.TENSOR, Kind.TENSORS)


@dataclass(frozen=True)
class Slice:
    base: Value
    dim: int
    index: Any


@dataclass
class Carried:
    param: Value
    first: Value
    next: Value
    result: Value


@dataclass
class Stack:
    """A list that gets one `item` in each trip, and is then stacked."""

    item: Value
    node: Aten


@dataclass(eq=False)
class Sweep:
    loop: Loop
    steps: list[Step] = field(default_factory=list)
    # By the view that `select` gives.
    slices: dict[Value, Slice] = field(default_factory=dict)
    carried: list[Carried] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    # The slices, and the tensors from before the loop, that a trip overwrites.
    stored: list[Slice] = field(default_factory=list)
    updated: list[Value] = field(default_factory=list)
    # The nodes of the body that work on numbers alone.
    counting: list[Node] = field(default_factory=list)
    # As a step's, about values from before the loop.
    conditions: list[tuple[Value, torch.dtype | None]] = field(default_factory=list)
    # All that the body defines.
    inner: set[Value] = field(default_factory=set)

    @property
    def nodes(self) -> list[Node]:
        return [self.loop, *(stack.node for stack in self.stacks)]

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        values = [*(c.next for c in self.carried), *(s.item for s in self.stacks), *self.updated]
        return {value.shape for value in values + [view for view, part in self.slices.items() if part in self.stored]}

    @property
    def tensors(self) -> list[Value]:
        """Those from before the loop that it reads whole."""
        read = [tensor for step in self.steps for tensor in step.tensors if tensor not in self.inner]
        return list(dict.fromkeys([*(c.first for c in self.carried), *read]))

    def counting_loop(self, indices: list[Any], numbers: list[Value]) -> Loop:
        """The loop without its tensors. It notes what the kernel needs to know of each trip."""
        loop = self.loop
        kept = [i for i, result in enumerate(loop.results) if result.kind not in _HOLDERS]
        note = Prim((*indices, *numbers), [], loop.location, NOTE_TRIP)
        body = Block([loop.body.params[i] for i in kept], [*self.counting, note], [loop.body.results[i] for i in kept])
        return replace(loop, args=tuple(loop.args[i] for i in kept), results=[loop.results[i] for i in kept], body=body)


class _Unsuited(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuited


class _Reader:
    def __init__(self, loop: Loop, block: Block, aliases: Aliases, reads: Mapping[Value, int]) -> None:
        self.sweep, self.block, self.aliases, self.reads = Sweep(loop), block, aliases, reads
        self.sweep.inner = {*loop.body.params, *(value for node in loop.body.nodes for value in node.results)}
        self.computed: set[Value] = set()
        # The tensor of each dtype that the body asks for, and the nodes that make its lists.
        self.dtypes: dict[Value, Value] = {}
        self.lists: dict[Value, Prim] = {}
        # What only the kernel knows.
        self.hidden = {value for value in self.sweep.inner if value.kind in _HOLDERS}

    def read(self) -> Sweep:
        sweep, loop = self.sweep, self.sweep.loop
        for node in loop.body.nodes:
            self.node(node)
        for param, first, following, result in zip(
            loop.body.params, loop.args, loop.body.results, loop.results, strict=True
        ):
            if param.kind is Kind.TENSOR:
                _require(following in self.computed and all(following is not c.next for c in sweep.carried))
                _require(len({(v.dtype, bool(v.shape)) for v in (param, first, following, result)}) == 1)
                _require(first not in sweep.updated)
                sweep.carried.append(Carried(param, first, following, result))
            elif param.kind is Kind.TENSORS:
                sweep.stacks.append(self.stack(param, first, following, result))
            else:
                _require(following not in self.hidden)
        _require(len(sweep.shapes) == 1 and sweep.shapes != {()})
        return sweep

    def node(self, node: Node) -> None:
        if isinstance(node, Aten) and node.op is torch.ops.aten.select.int:
            base, dim, index = node.args
            _require(base not in self.sweep.inner and isinstance(dim, int))
            self.sweep.slices[node.results[0]] = Slice(base, dim, index)
        elif step := as_step(node):
            self.step(step)
        elif isinstance(node, Prim) and node.name in ("tensors", "concat") and node.results[0].kind is Kind.TENSORS:
            self.lists[node.results[0]] = node
        elif isinstance(node, Prim) and node.name == "dtype" and node.args[0] in self.hidden:
            self.dtypes[node.results[0]] = node.args[0]
            self.hidden.add(node.results[0])
        else:
            _require(isinstance(node, Prim | Guard) and self.hidden.isdisjoint(uses(node)))
            on_numbers = all(value.kind not in _HOLDERS for value in (*uses(node), *node.results))
            _require(on_numbers or asks_shape_or_type(node))
            if isinstance(node, Prim) and node.name == "dtype":
                self.dtypes[node.results[0]] = node.args[0]
            self.sweep.counting.append(node)

    def step(self, step: Step) -> None:
        sweep = self.sweep
        _require(step.node.grad_mode == sweep.loop.grad_mode)
        if step.passes_through:
            _require(step.tensors[0] in self.computed and self.aliases.may_copy(step.target, sweep.loop.body.results))
        for value, dtype in step.conditions:
            value = self.dtypes.get(value, value)
            if value in sweep.slices:
                value = sweep.slices[value].base
            if value in sweep.inner:
                _require(value.kind is Kind.TENSOR and value.dtype is dtype)
            else:
                sweep.conditions.append((value, dtype))
        # A kernel stores at the end of a trip, so a slice that might be the stored one can't be read after the store.
        for part in (sweep.slices[tensor] for tensor in step.tensors if tensor in sweep.slices):
            _require(all(part == other or part.base is not other.base for other in sweep.stored))
        if not step.in_place:
            self.computed.add(step.target)
        elif step.target in sweep.slices:
            sweep.stored += [part for part in [sweep.slices[step.target]] if part not in sweep.stored]
        elif step.target not in self.computed:
            _require(step.target not in sweep.inner)
            if step.target not in sweep.updated:
                sweep.updated.append(step.target)
        sweep.steps.append(step)

    def stack(self, param: Value, first: Value, following: Value, result: Value) -> Stack:
        nodes = self.block.nodes
        start = next((node for node in nodes if first in node.results), None)
        _require(isinstance(start, Prim) and start.name == "tensors" and start.args == ((),))
        joined = self.lists.get(following)
        _require(joined and joined.name == "concat" and joined.args[0] is param and joined.args[1] in self.lists)
        assert joined
        added = self.lists[joined.args[1]]
        _require(added.name == "tensors" and len(added.args[0]) == 1 and added.args[0][0] in self.computed)
        _require(self.reads.get(result) == 1)
        # The stack is made early, so nothing may change its items before its own turn.
        for node in nodes[nodes.index(self.sweep.loop) + 1 :]:
            if isinstance(node, Aten) and node.op is torch.ops.aten.stack.default and node.args[0] is result:
                _require(isinstance(node.args[1], int) and node.grad_mode == self.sweep.loop.grad_mode)
                return Stack(added.args[0][0], node)
            _require(isinstance(node, Guard) or not has_effect(node))
        raise _Unsuited


def as_sweep(node: Node, block: Block, aliases: Aliases, reads: Mapping[Value, int]) -> Sweep | None:
    """None if `node`, which is in `block`, can't be part of a kernel. `reads` counts the uses of each value."""
    try:
        return _Reader(node, block, aliases, reads).read() if isinstance(node, Loop) else None
    except _Unsuited:
        return None


def all_written(node: Node) -> list[Value]:
    return [value for inner in walk(Block(nodes=[node])) for value in written(inner)]
