"""Splits a loop where a layer lies between its recurrences.

Such a layer takes all the trips at once, as one larger batch. What lies between two of them becomes scans, and one that
is all elementwise then runs as one kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..derive.residuals import free_in, needed_for
from ..derive.trips import State, Trips
from ..graph import Aten, Node, Value, values_in
from ..typed.builder import Untyped
from ..typed.nodes import Inlined, Known
from ..typed.operators import REDUCTIONS, RESHAPES, apply, aten, reduced_axes
from .specialise import Specialiser


def _can_batch(node: Node) -> bool:
    if isinstance(node, Known):
        is_reduction = node.name in ("sum", "mean", "amax", "amin") and bool(node.args[0].shape)
        return is_reduction or node.name in (*RESHAPES, "linear")
    return not isinstance(node, Inlined)


class Stages:
    """Adds the stages of `trips`. Then `stacks` has the stack of each item, and `lasts` the last of each of those."""

    def __init__(self, s: Specialiser, trips: Trips, lasts: Sequence[Value]) -> None:
        # Slow to import.
        import networkx

        self.s, self.trips, self.wanted = s, trips, lasts
        self.stacks: dict[Value, Value] = dict(trips.slices)
        self.lasts: dict[Value, Value] = {}
        self.makers = {node.results[0]: node for node in trips.nodes}
        self.states = {state.param: state for state in trips.states}
        graph = networkx.DiGraph()
        graph.add_nodes_from([*self.states, *self.makers])
        graph.add_edges_from((state.next, param) for param, state in self.states.items())
        graph.add_edges_from(
            (arg, v) for v, node in self.makers.items() for arg in values_in(node.args) if arg in graph
        )
        ends = [value for value in (*trips.items, *lasts) if value in graph]
        graph.remove_nodes_from(set(graph).difference(ends, *(networkx.ancestors(graph, end) for end in ends)))
        self.graph, cycles = graph, networkx.condensation(graph)
        # How many batched nodes lie on the way to each value.
        levels: dict[Value, int] = {}
        batched: set[Value] = set()
        for cycle in networkx.topological_sort(cycles):
            first, *others = values = cycles.nodes[cycle]["members"]
            node = self.makers.get(first)
            varies = node is not None and (node.args[0] in graph or node.args[0] in trips.slices)
            if node is not None and not others and first not in lasts and _can_batch(node) and varies:
                batched.add(first)
            before = (levels.get(arg, 0) for value in values for arg in graph.predecessors(value))
            levels.update(dict.fromkeys(values, max(before, default=0) + (first in batched)))
        for level in sorted(set(levels.values())):
            here = [value for value in graph if levels[value] == level]
            for value in (value for value in here if value in batched):
                self.stacks[value] = self._batched(self.makers[value])
            for part in networkx.weakly_connected_components(graph.subgraph(v for v in here if v not in batched)):
                self._scan(part)

    def _batched(self, node: Any) -> Value:
        s, count, rest = self.s, self.trips.count, node.args[1:]
        tensor, dims, s.typed.where = self.stacks[node.args[0]], s.typed.shape(node.results[0]), node.location
        if node.name == "linear":
            return s.op(node.op, tensor, *rest)
        if node.name in RESHAPES:
            return s.op(aten.reshape.default, tensor, (count, *dims), grad_mode=node.grad_mode)
        if node.name in REDUCTIONS:
            axes = tuple(axis + 1 for axis in reduced_axes(node.named, len(node.args[0].shape)))
            op = {"sum": aten.sum.dim_IntList, "mean": aten.mean.dim}.get(node.name, node.op)
            return s.op(op, tensor, axes, node.named.get("keepdim", False), grad_mode=node.grad_mode)
        batch = s.op(aten.flatten.using_ints, tensor, 0, 1)
        whole = (s.typed.shape(batch)[0], *dims[1:])
        (result,) = s.add_plain(replace(node, args=(batch, *rest), results=[s.typed.tensor(tensor.dtype, whole)]))
        s.typed.dims[result] = whole
        return s.op(aten.reshape.default, result, (count, *dims))

    def _scan(self, part: set[Value]) -> None:
        s, typed = self.s, self.s.typed
        own = Trips(self.trips.count, [node for value, node in self.makers.items() if value in part])
        own.states = [state for param, state in self.states.items() if param in part]
        for node in own.nodes:
            if not isinstance(node, Known | Inlined):
                assert isinstance(node, Aten)
                typed.where = node.location
                raise Untyped(f"{node.name} is part of a recurrence")
        if not own.nodes or any(state.next not in part for state in own.states):
            raise Untyped("a state is only a layer's result")
        for value in dict.fromkeys(self.wanted):
            if value in part and all(value is not state.next for state in own.states):
                unread = apply(typed, aten.zeros.default, typed.shape(value), dtype=value.dtype, device=typed.device)
                s.inert.add(unread)
                own.states.append(State(typed.like(value), unread, value))
        own.slices = {
            value: self.stacks[value] for value in free_in(own.nodes) if value in self.stacks and value not in part
        }
        inside = [value for value in self.graph if value in part]
        own.items = [v for v in inside if v in self.trips.items or not part.issuperset(self.graph.successors(v))]
        own.nodes = needed_for(own.nodes, [*own.items, *(state.next for state in own.states)])
        typed.where = own.nodes[-1].location
        scan = own.scan(typed)
        for value, result in zip(scan.body.results, scan.results, strict=True):
            s.note_flags([result], value in s.active, value in s.inert)
        for state, last in zip(own.states, scan.results, strict=False):
            self.lasts.setdefault(state.next, last)
        self.stacks.update(zip(own.items, scan.results[len(own.states) :], strict=True))
        typed.add(scan)
