"""The unit for a scan. The backward of each output is a scan too, which runs from the last trip to the first.

In the last trips some operators get no gradient, such as a neuron's final reset. Eager doesn't run their backward, and
a gradient of zero would turn their infinities into NaN. So what they give is masked in those trips.
"""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from ..builder import Builder
from ..graph import Block, Node, Prim, Value
from ..passes.dead_code import prune
from ..typed.builder import Dims, Typed, Untyped, is_tensor, substituted
from ..typed.nodes import Known, Scan
from ..typed.operators import apply, aten, base_of
from ..units import Unit
from .assembly import Draft, Setting, assembled, tokens
from .residuals import bytes_of, cheapest, free_in, needed_for, split
from .reverse import added, flows, is_spent, opened, pulled_back, reached, reverse, saved_by, summed_to
from .trips import State, Trips, add_loop, add_plain_loop

# Within this many trips from the end, the set of values that have a gradient must have settled.
MAX_UNSETTLED = 8


def _filled(typed: Typed, dims: Dims, dtype: torch.dtype | None, value: Any = 0) -> Value:
    with typed.diverted(None):
        return apply(typed, aten.full.default, dims, value, dtype=dtype, device=torch.device("cpu"))


class _Backward:
    """That of one output, which is the last value of a state or the stack of an item."""

    def __init__(self, typed: Typed, trips: Trips, active: Collection[Value], position: int) -> None:
        self.typed, self.trips, self.active = typed, trips, active
        self.last = trips.states[position] if position < len(trips.states) else None
        self.item = None if self.last else trips.items[position - len(trips.states)]
        self.params = {*(state.param for state in trips.states), *trips.slices}
        self.made = {node.results[0] for node in trips.nodes}
        # The values that have a gradient in the last trip, in the one before, and so on. The last set holds from there.
        self.sets = [reached(trips.nodes, [self.last.next if self.last else trips.items[position - len(trips.states)]], active)]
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
                own.states.append(State(param, first, grads.get(state.param) or apply(typed, aten.zeros_like.default, param)))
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


def scan_unit(setting: Setting, scan: Scan, outputs: list[Value], roots: Collection[Value]) -> tuple[Unit, int]:
    """`roots` are the outputs that have a gradient. Also returns the least number of trips that the unit is right for."""
    typed, trips, is_private = setting.builder(scan.location), Trips.of(scan), setting.is_private
    pool, count = opened(trips.nodes), len(trips.states)
    makers, marks = {node.results[0]: node for node in pool}, tokens(len(outputs))
    lasts = {state.next: last for state, last in zip(trips.states, scan.results, strict=False) if last in outputs}
    exposed = {value: outputs.index(last) for value, last in lasts.items() if last in roots and setting.is_exposed(last)}
    add_plain_loop(typed, trips, scan.results, {value: marks[index] for value, index in exposed.items()})
    plain = Block(marks, typed.nodes, list(outputs))

    passes = {out: _Backward(typed, trips, setting.active, scan.results.index(out)) for out in outputs if out in roots}
    # The tensor from outside that each value of a trip is, or is a part of.
    params = [state.param for state in trips.states]
    outer = {value: value for value in free_in(trips.nodes) if is_tensor(value) and value not in params} | trips.slices
    saved = dict.fromkeys(value for each in passes.values() for node in each.flowing for value in saved_by(node))
    twins = {value: typed.like(value) for value in saved if value in outer and not is_private(outer[value])}
    ends = {state.param: state.first for state in trips.states} | {base_of(v, makers): last for v, last in lasts.items()}
    bases = [base_of(value, makers) for value in saved if value not in twins]
    checked = [whole for base in bases if (whole := (outer | ends).get(base)) is not None and not is_private(whole)]
    for output, each in passes.items():
        each.derive(output, twins)
    pool += [node for each in passes.values() for node in each.early]
    stacks = {item: stack for item, stack in zip(trips.items, scan.results[count:], strict=True) if stack in outputs}
    largest = max((node.results[0] for node in pool), key=bytes_of)

    def cost(value: Value) -> int:
        if value in outer:
            return 0 if is_private(outer[value]) else bytes_of(value) * 2 // (1 if value in trips.slices else 8)
        if value in stacks and is_private(stacks[value]):
            return 1
        # One kernel stores tensors of one shape.
        return bytes_of(value) if value.shape == largest.shape else 4 * bytes_of(largest)

    wanted = list(dict.fromkeys(value for each in passes.values() for value in each.wanted))
    kept = cheapest(pool, wanted, cost, twins.values())
    extra = [value for value in kept if value not in outer and not (value in stacks and is_private(stacks[value]))]

    # What forward takes over from a backward may need that one's numbers.
    typed.restart([node for each in passes.values() for node in each.outside if isinstance(node, Prim)])
    items = [*stacks, *extra]
    own = replace(trips, nodes=needed_for(pool, [*(state.next for state in trips.states), *items]), items=items)
    finals, made = add_loop(typed, own, {twin: value for value, twin in twins.items()})
    renamed = dict(zip([*scan.results[:count], *stacks.values()], [*finals, *made], strict=False))
    whole = dict(zip(items, made, strict=True)) | {twin: outer[value] for value, twin in twins.items()}
    for value in (value for value in kept if value in outer):
        whole[value] = outer[value] if is_private(outer[value]) else apply(typed, aten.clone.default, outer[value])
    names = [*twins.values(), *kept]
    results = [*substituted(outputs, renamed), *(whole[value] for value in names), *substituted(checked, renamed)]
    forward = prune(Block([], typed.nodes, results))

    is_whole = {twins.get(value, value) for value in outer if value not in trips.slices} | (outer.keys() - trips.slices.keys())
    residuals = [value if value in is_whole else typed.like(whole[value]) for value in names]
    slices = {value: residual for value, residual in zip(names, residuals, strict=True) if value not in is_whole}
    drafts: list[Draft | None] = []
    for output in outputs:
        if (each := passes.get(output)) is None:
            drafts.append(None)
            continue
        nodes, grads = each.finish(needed_for(pool, each.wanted, kept), slices)
        follows = {index for value, index in exposed.items() if value in each.sets[0] and outputs[index] is not output}
        spent = {node for node in each.flowing if is_spent(node)}
        spends = {outputs.index(other) for other, theirs in passes.items() if spent.intersection(theirs.flowing)}
        drafts.append(Draft(nodes, each.grad, grads, frozenset(follows), frozenset(spends)))
    held = free_in([scan]) if names else ()
    residuals += [replace(value) for value in checked]
    unit = assembled(setting, trips.nodes, plain, forward, residuals, drafts, held)
    return unit, max((len(each.sets) for each in passes.values()), default=1)
