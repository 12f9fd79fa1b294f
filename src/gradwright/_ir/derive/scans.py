"""The unit for a scan."""

from collections.abc import Collection
from dataclasses import replace

from ..builder import substituted
from ..graph import Block, Prim, Value
from ..passes.dead_code import prune
from ..typed.builder import is_tensor
from ..typed.nodes import Scan
from ..typed.operators import apply, aten, base_of
from ..units import Unit
from .assembly import Draft, Setting, assembled, tokens
from .residuals import bytes_of, cheapest, free_in, needed_for
from .reverse import is_spent, opened, saved_by
from .reverse_scan import ReverseScan
from .trips import Trips, add_loop, add_plain_loop


class _Builder:
    def __init__(self, setting: Setting, scan: Scan, outputs: list[Value], roots: Collection[Value]) -> None:
        self.setting, self.scan, self.outputs, self.is_private = setting, scan, outputs, setting.is_private
        self.typed, self.trips = typed, trips = setting.builder(scan.location), Trips.of(scan)
        # By a value of a trip: the output that is its last, and the one that is its stack.
        pairs = list(zip(scan.body.results, scan.results, strict=True))
        self.lasts = {value: output for value, output in pairs[: scan.states] if output in outputs}
        self.stacks = {value: output for value, output in pairs[scan.states :] if output in outputs}
        self.exposed = {
            v: outputs.index(out) for v, out in self.lasts.items() if out in roots and setting.is_exposed(out)
        }
        self.passes = {
            out: ReverseScan(typed, trips, setting.active, scan.results.index(out)) for out in outputs if out in roots
        }
        # The tensor from outside that a value of a trip is, or is a slice of.
        params = [state.param for state in trips.states]
        self.outer = {v: v for v in free_in(trips.nodes) if is_tensor(v) and v not in params} | trips.slices
        self.saved = dict.fromkeys(v for each in self.passes.values() for node in each.flowing for v in saved_by(node))
        # As in `straight.py`.
        self.twins = {v: typed.like(v) for v in self.saved if v in self.outer and not self.is_private(self.outer[v])}
        self.pool = opened(trips.nodes)
        # The values that the plain loop has too.
        self.own = {*params, *(node.results[0] for node in trips.nodes)}

    def plain(self, kept: list[Value]) -> tuple[Block, list[Value]]:
        """Also returns the inputs that a replay needs.

        It needn't compute what forward has kept, and takes that from the residuals. So if all that a gradient depends
        on was kept, the large inputs can go.
        """
        marks, count = tokens(len(self.outputs) + len(self.twins) + len(kept)), len(self.outputs)
        stacks = {
            v: mark for v, mark in zip(kept, marks[count + len(self.twins) :], strict=True) if v not in self.outer
        }
        held = free_in([self.scan]) if kept or self.twins else []
        if self.own.issuperset(stacks):
            read = {self.outer[value] for value in (*kept, *self.twins) if value in self.outer}
            held = [
                value
                for value in held
                if value in read or value not in self.trips.slices.values() or value in self.outer
            ]
        else:
            stacks = {}
        self.typed.restart([])
        add_plain_loop(
            self.typed, self.trips, self.scan.results, {v: marks[i] for v, i in self.exposed.items()}, stacks
        )
        return Block(marks, self.typed.nodes, list(self.outputs)), held

    def checked(self) -> list[Value]:
        """The other tensors that eager saves a part of, and that someone could overwrite."""
        makers = {node.results[0]: node for node in self.pool}
        whole = self.outer | {state.param: state.first for state in self.trips.states}
        whole |= {base_of(value, makers): last for value, last in self.lasts.items()}
        bases = [base_of(value, makers) for value in self.saved if value not in self.twins]
        return [whole[base] for base in bases if base in whole and not self.is_private(whole[base])]

    def _is_stacked_anyway(self, value: Value) -> bool:
        return value in self.stacks and self.is_private(self.stacks[value])

    def kept(self) -> list[Value]:
        largest = max((node.results[0] for node in self.pool), key=bytes_of)

        def cost(value: Value) -> int:
            if value in self.outer:
                # One that someone could overwrite is copied, but only once if it is the same in every trip.
                copied = 2 * bytes_of(value) if value in self.trips.slices else bytes_of(value) // 4
                return 0 if self.is_private(self.outer[value]) else copied
            if self._is_stacked_anyway(value):
                return 1
            # One kernel stores tensors of one shape.
            size = bytes_of(value) if value.shape == largest.shape else 4 * bytes_of(largest)
            return size if value in self.own else size + bytes_of(largest)

        wanted = list(dict.fromkeys(value for each in self.passes.values() for value in each.wanted))
        return cheapest(self.pool, wanted, cost, self.twins.values())

    def forward(self, kept: list[Value], checked: list[Value]) -> Block:
        """Its residuals are for the twins, for `kept` and for `checked`."""
        typed, trips, outer = self.typed, self.trips, self.outer
        # What it takes over from a backward may need that one's numbers.
        typed.restart([node for each in self.passes.values() for node in each.outside if isinstance(node, Prim)])
        items = [*self.stacks, *(value for value in kept if value not in outer and not self._is_stacked_anyway(value))]
        own = replace(
            trips, nodes=needed_for(self.pool, [*(state.next for state in trips.states), *items]), items=items
        )
        lasts, stacks = add_loop(typed, own, {twin: value for value, twin in self.twins.items()})
        renamed = dict(zip([*self.scan.results[: len(lasts)], *self.stacks.values()], [*lasts, *stacks], strict=False))
        whole = dict(zip(items, stacks, strict=True))
        for value in (value for value in kept if value in outer):
            whole[value] = (
                outer[value] if self.is_private(outer[value]) else apply(typed, aten.clone.default, outer[value])
            )
        results = [*self.outputs, *(outer[value] for value in self.twins), *(whole[value] for value in kept), *checked]
        return prune(Block([], typed.nodes, substituted(results, renamed)))

    def draft(self, output: Value, kept: list[Value], slices: dict[Value, Value]) -> Draft:
        own, position = self.passes[output], self.outputs.index
        nodes, grads = own.finish(needed_for(self.pool, own.wanted, kept), slices)
        follows = {index for value, index in self.exposed.items() if value in own.sets[0]} - {position(output)}
        spent = set(filter(is_spent, own.flowing))
        spends = {position(other) for other, each in self.passes.items() if spent.intersection(each.flowing)}
        return Draft(nodes, own.grad, grads, frozenset(follows), frozenset(spends))

    def unit(self) -> Unit:
        checked = self.checked()
        for output, each in self.passes.items():
            each.derive(output, self.twins)
            self.pool += each.early
        kept = self.kept()
        forward = self.forward(kept, checked)
        # Backward takes slices of a residual, unless that is the same in every trip.
        names, slices = [*self.twins.items(), *((value, value) for value in kept)], {}
        for (value, name), whole in zip(names, forward.results[len(self.outputs) :], strict=False):
            if self.outer.get(value) is not value:
                slices[name] = self.typed.like(whole)
        residuals = [*(slices.get(name, name) for _, name in names), *(replace(value) for value in checked)]
        drafts = [self.draft(output, kept, slices) if output in self.passes else None for output in self.outputs]
        plain, held = self.plain(kept)
        return assembled(self.setting, self.trips.nodes, plain, forward, residuals, drafts, held)


def scan_unit(setting: Setting, scan: Scan, outputs: list[Value], roots: Collection[Value]) -> tuple[Unit, int]:
    """`roots` are the outputs that have a gradient. Also returns the least number of trips that it is right for."""
    builder = _Builder(setting, scan, outputs, roots)
    return builder.unit(), max((len(each.sets) for each in builder.passes.values()), default=1)
