"""The backward of one output of a scan. It is a scan too, which runs from the last trip to the first.

In the last trips some operators get no gradient, such as a neuron's final reset. Eager doesn't run their backward, and
a gradient of zero would turn their infinities into NaN. So what they give is masked in those trips.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from ..builder import Builder
from ..graph import Block, Node, Value
from ..passes.dead_code import prune
from ..typed.builder import Dims, Typed, Untyped
from ..typed.nodes import Known
from ..typed.operators import apply, aten
from .residuals import free_in, needed_for, split
from .reverse import added, flows, pulled_back, reached, reverse, summed_to
from .trips import State, Trips, add_loop

# Within this many trips from the end, the set of values that have a gradient must have settled.
MAX_UNSETTLED = 8


def _filled(typed: Typed, dims: Dims, dtype: torch.dtype | None, value: Any = 0) -> Value:
    with typed.diverted(None):
        return apply(typed, aten.full.default, dims, value, dtype=dtype, device=typed.device)


class ReverseScan:
    """The output is the last value of a state or the stack of an item."""

    def __init__(self, typed: Typed, trips: Trips, active: Collection[Value], position: int) -> None:
        self.typed, self.trips, self.active = typed, trips, active
        self.last = trips.states[position] if position < len(trips.states) else None
        self.item = None if self.last else trips.items[position - len(trips.states)]
        self.params = {*(state.param for state in trips.states), *trips.slices}
        self.made = {node.results[0] for node in trips.nodes}
        # The values that have a gradient in the last trip, in the one before, and so on. The last set holds from there.
        self.sets = [
            reached(trips.nodes, [self.last.next if self.last else trips.items[position - len(trips.states)]], active)
        ]
        while (earlier := self._before(self.sets[-1])) != self.sets[-1]:
            self.sets.append(earlier)
            if len(self.sets) > MAX_UNSETTLED:
                raise Untyped("its gradients don't settle")
        self.flowing = [node for node in trips.nodes if any(self._when(node.results[0])) and flows(node, active)]
        self.own = Trips(trips.count)
        self.outside: list[Node] = []
        self.flags: dict[tuple[bool, ...], Value] = {}
        # The sum so far in this trip, for each tensor from outside and each shape of its terms.
        self.sums: dict[tuple[Value, Any], Value] = {}
        # Each linear layer, and its gradient. Its weight's is one product, after the loop.
        self.layers: dict[Known, Value] = {}

    def _before(self, later: set[Value]) -> set[Value]:
        seeds = [state.next for state in self.trips.states if state.param in later and state.next in self.active]
        return reached(self.trips.nodes, [*seeds, *filter(None, [self.item])], self.active)

    def _when(self, value: Value) -> tuple[bool, ...]:
        return tuple(value in each for each in self.sets)

    def _masked(self, term: Value, when: tuple[bool, ...]) -> Value:
        typed = self.typed
        if when not in self.flags:
            self.flags[when], flags = typed.tensor(torch.bool, (), "reached"), Builder(typed.where)
            every = self.own.slices[self.flags[when]] = _filled(typed, (self.trips.count,), torch.bool, when[-1])
            for back in (back for back, flag in enumerate(when) if flag != when[-1]):
                flags.aten(aten.fill_.Scalar, flags.aten(aten.select.int, every, 0, -1 - back), when[back])
            typed.nodes += flags.nodes
        return apply(typed, aten.where.ScalarOther, self.flags[when], term, 0.0)

    def _filter(self, grads: dict[Value, Value], node: Node, value: Value, term: Value) -> Value | None:
        when = self._when(node.results[0])
        is_outside = value not in self.made and value not in self.params
        is_layer = is_outside and isinstance(node, Known) and node.name == "linear"
        term = grads[node.results[0]] if is_layer else term
        if not all(when) and not (value in self.made and when == self._when(value)):
            term = self._masked(term, when)
        if is_layer and isinstance(node, Known):
            self.layers[node] = term
        elif is_outside:
            key = value, (term.dtype, term.shape)
            self.sums[key] = added(self.typed, self.sums.get(key), term)
        return None if is_outside else term

    def derive(self, result: Value, twins: dict[Value, Value]) -> None:
        """Fills in `own`, but for the slices that it takes from residuals."""
        typed, own, trips = self.typed, self.own, self.trips
        typed.restart(self.outside)
        self.grad, self.twins = typed.like(result), twins
        self.carried = [state for state in trips.states if state is self.last or any(self._when(state.param))]
        grads: dict[Value, Value] = {}
        with typed.diverted(own.nodes):
            params = [typed.like(state.param) for state in self.carried]
            for state, param in zip(self.carried, params, strict=True):
                if any(self._when(state.next)):
                    grads[state.next] = added(typed, grads.get(state.next), param)
            if self.item is not None:
                own.slices[view := typed.like(self.item)] = self.grad
                grads[self.item] = added(typed, grads.get(self.item), view)
            reverse(typed, trips.nodes, grads, self.active, twins, functools.partial(self._filter, grads))
            for state, param in zip(self.carried, params, strict=True):
                first = self.grad if state is self.last else _filled(typed, typed.shape(param), param.dtype)
                own.states.append(
                    State(param, first, grads.get(state.param) or apply(typed, aten.zeros_like.default, param))
                )
            for term in self.sums.values():
                first, total = _filled(typed, typed.shape(term), term.dtype), typed.like(term)
                own.states.append(State(total, first, added(typed, total, term)))
        self.sliced = [view for view in trips.slices if view in grads]
        own.items = [grads[view] for view in self.sliced]
        for node, term in self.layers.items():
            own.items += [term, twins.get(node.args[0], node.args[0])]
        given = [*(state.param for state in own.states), *own.slices]
        self.early, late = split(own.nodes, given)
        results = [*(state.next for state in own.states), *own.items]
        own.nodes = needed_for(late, results)
        self.wanted = [value for value in free_in(own.nodes, results) if value not in given]

    def finish(self, again: list[Node], slices: dict[Value, Value]) -> tuple[list[Node], dict[Value, Value]]:
        """`again` recomputes what is wanted from `slices` of the residuals. Returns the nodes and the gradients."""
        typed, own, trips = self.typed, self.own, self.trips
        typed.restart(self.outside)
        own.nodes = again + own.nodes
        read = free_in(own.nodes, [*(state.next for state in own.states), *own.items])
        own.slices = {view: tensor for view, tensor in (slices | own.slices).items() if view in read}
        lasts, stacks = add_loop(typed, own, {}, backwards=True)
        pairs = zip(self.carried, lasts, strict=False)
        terms = [(state.first, last) for state, last in pairs if state.param in self.sets[-1]]
        terms += [(value, last) for (value, _), last in zip(self.sums, lasts[len(self.carried) :], strict=True)]
        terms += [(trips.slices[view], stack) for view, stack in zip(self.sliced, stacks, strict=False)]
        for index, node in enumerate(self.layers):
            grad, given = stacks[len(self.sliced) + 2 * index :][:2]
            terms += pulled_back(typed, replace(node, args=(given, *node.args[1:])), grad, self.active, self.twins)
        grads: dict[Value, Value] = {}
        for value, term in terms:
            if value in self.active:
                grads[value] = added(typed, grads.get(value), summed_to(typed, term, value))
        if not grads:
            raise Untyped("its gradient dies out")
        return prune(Block([], typed.nodes, list(grads.values()))).nodes, grads
