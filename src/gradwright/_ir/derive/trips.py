"""Writes a scan as a loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..builder import Builder, substituted
from ..facts import is_elementwise
from ..graph import Block, Kind, Loop, Node, Prim, Value
from ..typed.builder import Dim, Typed
from ..typed.nodes import Scan
from ..typed.operators import aten
from .assembly import with_calls, without_autograd


@dataclass
class State:
    param: Value
    first: Value
    next: Value


@dataclass
class Trips:
    """The parts of a scan, by name."""

    count: Dim
    nodes: list[Node] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    # The tensor that each slice is taken from.
    slices: dict[Value, Value] = field(default_factory=dict)
    items: list[Value] = field(default_factory=list)

    @staticmethod
    def of(scan: Scan) -> "Trips":
        (count, *given), body, n = scan.args, scan.body, scan.states
        states = list(map(State, body.params[:n], given[:n], body.results[:n]))
        return Trips(count, body.nodes, states, dict(zip(body.params[n:], given[n:], strict=True)), body.results[n:])

    def stack_like(self, typed: Typed, item: Value) -> Value:
        return typed.tensor(item.dtype, (self.count, *typed.shape(item)), item.name)

    def scan(self, typed: Typed) -> Scan:
        args = self.count, *(state.first for state in self.states), *self.slices.values()
        params, nexts = [state.param for state in self.states], [state.next for state in self.states]
        results = [*map(typed.like, nexts), *(self.stack_like(typed, item) for item in self.items)]
        body = Block([*params, *self.slices], self.nodes, [*nexts, *self.items])
        return Scan(args, results, typed.where, body, len(self.states))


class _Loop:
    def __init__(self, typed: Typed, trips: Trips, backwards: bool) -> None:
        self.typed, self.trips = typed, trips
        self.body, self.counter = Builder(typed.where), Value(Kind.INT, name="trip")
        self.following = self.body.prim("add", self.counter, 1)
        self.index = self.body.prim("sub", trips.count, self.following, kind=Kind.INT) if backwards else self.counter
        self.goes_on = self.body.prim("gt", trips.count, self.following)
        for view, tensor in trips.slices.items():
            self.select(tensor, view)

    def select(self, tensor: Value, view: Value) -> Value:
        self.body.aten(aten.select.int, tensor, 0, self.index)
        self.body.nodes[-1].results = [view]
        return view

    def finish(self, states: Sequence[State], results: list[Value]) -> None:
        params = [Value(Kind.BOOL), self.counter, *(state.param for state in states)]
        body = Block(params, self.body.nodes, [self.goes_on, self.following, *(state.next for state in states)])
        args = True, 0, *(state.first for state in states)
        self.typed.nodes.append(Loop(args, [Value(Kind.BOOL), Value(Kind.INT), *results], self.typed.where, body))


def add_loop(
    typed: Typed, trips: Trips, renamed: dict[Value, Any], *, backwards: bool = False
) -> tuple[list[Value], list[Value]]:
    """For a run with gradients off, in the form that one kernel can hold. Returns the last states, and the stacks."""
    loop, outside, inner = _Loop(typed, trips, backwards), Builder(typed.where), dict(renamed)
    loop.body.nodes += without_autograd(trips.nodes, inner)
    fresh = {node.results[0] for node in loop.body.nodes if is_elementwise(node)}
    states, stacks = [], [trips.stack_like(typed, item) for item in trips.items]
    for state in trips.states:
        following = substituted(state.next, inner)
        if following not in fresh:
            loop.body.aten(aten.clone.default, following)
            loop.body.nodes[-1].results = [following := typed.like(following)]
        fresh.discard(following)
        states.append(replace(state, next=following))
    for item, stack in zip(trips.items, stacks, strict=True):
        outside.aten(aten.empty.memory_format, typed.shape(stack), dtype=stack.dtype, device=typed.device)
        outside.nodes[-1].results = [stack]
        loop.body.aten(aten.copy_.default, loop.select(stack, typed.like(item)), substituted(item, inner))
    typed.nodes += outside.nodes
    loop.finish(states, lasts := [typed.like(state.param) for state in states])
    return lasts, stacks


def add_plain_loop(
    typed: Typed,
    trips: Trips,
    results: list[Value],
    tokens: Mapping[Value, Value] = {},
    stacks: Mapping[Value, Value] = {},
) -> None:
    """For autograd. It defines `results`.

    Each value among `tokens` goes through `rejoined`, and each among `stacks` through `restore_`.
    """
    loop, outside = _Loop(typed, trips, backwards=False), Builder(typed.where)
    renamed: dict[Value, Any] = {}

    def restore(value: Value) -> None:
        if value in stacks:
            loop.body.add(Prim((value, stacks[value], loop.index), [], typed.where, "restore_"))

    for state in trips.states:
        restore(state.param)
    for node in with_calls(trips.nodes):
        loop.body.nodes.append(replace(node, args=substituted(node.args, renamed)))
        restore(value := node.results[0])
        if value in tokens:
            renamed[value] = typed.like(value)
            loop.body.add(Prim((value, tokens[value], loop.goes_on), [renamed[value]], node.location, "rejoined"))
    states = [replace(state, next=substituted(state.next, renamed)) for state in trips.states]
    lists = [Value(Kind.TENSORS) for _ in trips.items]
    for item in trips.items:
        param, last = Value(Kind.TENSORS), loop.body.prim("tensors", (substituted(item, renamed),))
        states.append(State(param, outside.prim("tensors", ()), loop.body.prim("concat", param, last)))
    typed.nodes += outside.nodes
    loop.finish(states, [*results[: len(trips.states)], *lists])
    after = Builder(typed.where)
    for items, stack in zip(lists, results[len(trips.states) :], strict=True):
        after.aten(aten.stack.default, items)
        after.nodes[-1].results = [stack]
    typed.nodes += after.nodes
