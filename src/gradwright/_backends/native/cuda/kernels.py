"""Writes a kernel as CUDA C++. `runtime/gradwright_cuda.h` explains the words that it uses.

A thread keeps every value in registers, so there are no passes over memory. What a row's elements need both before and
after a fold is computed twice.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...._ir.graph import Value
from ..body import NAME, BodyWriter
from ..fusion.elementwise import DIVISIONS
from ..fusion.groups import Level
from ..fusion.stages import Call, Cell, Compute, Pass, Plan, Repeat, Stage, flattened
from ..syntax import ELEMENT_TYPES, STORAGE_TYPES
from . import rounding

# A place, and what to put there.
_Store = tuple[Cell, Cell]


@dataclass(frozen=True)
class CudaKernel:
    source: str
    # For each input and then each result: whether what is written there must be ATen's, bit for bit.
    exact: tuple[bool, ...]
    holds_under_autocast: bool


def _definitions(stages: Iterable[Stage]) -> list[Compute | Call]:
    """A routine is one more step here, so only folds remain calls."""
    found: list[Compute | Call] = []
    for stage in flattened(stages):
        if isinstance(stage, Pass):
            found += stage.computes
        elif stage.is_fold:
            found.append(stage)
        else:
            text, dtype = f"gw::{stage.name}({{self}})", stage.target.dtype
            found.append(Compute(stage.target, text, {"self": (stage.source, dtype)}, dtype, True, stage.location))
    return found


def _stores(stages: Iterable[Stage]) -> list[_Store]:
    return [store for stage in flattened(stages) if isinstance(stage, Pass) for store in stage.stores]


def _needed(definitions: Sequence[Compute | Call], cells: Iterable[Cell]) -> list[Compute]:
    """The elementwise steps that lead to `cells`."""
    wanted, found = set(cells), []
    for each in reversed(definitions):
        if isinstance(each, Compute) and each.target.level is Level.element and each.target in wanted:
            wanted.update(each.reads)
            found.append(each)
    return found[::-1]


def _reads(definitions: Iterable[Compute | Call], stores: Iterable[_Store] = ()) -> list[Cell]:
    return list(dict.fromkeys([*(c for each in definitions for c in each.reads), *(source for _, source in stores)]))


def _exact_operands(plan: Plan, operands: list[Cell]) -> tuple[bool, ...]:
    rough = {output.cell for output in plan.outputs if output.form in ("sum", "mean")}
    calls = (stage for stage in flattened(plan.stages) if isinstance(stage, Call))
    rough |= {call.target for call in calls if call.name == "sum"}
    definitions = _definitions(plan.stages)
    rough |= {each.target for each in definitions if isinstance(each, Compute) and rounding.is_approximate(each)}
    flows = [(each.target, cell) for each in definitions for cell in each.reads] + _stores(plan.stages)
    # What one trip stores, a later one may read through another slice.
    flows += [(a.cell, b.cell) for a in plan.inputs for b in plan.inputs if b.stored and a.tensor is b.tensor]
    while reached := {target for target, source in flows if source in rough} - rough:
        rough |= reached
    return tuple(cell not in rough for cell in operands)


class _Writer(BodyWriter):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.sums = [output.cell for output in plan.outputs if output.form in ("sum", "mean")]
        overwritten = {given.tensor for given in plan.inputs if given.stored}
        self.fixed = {given.cell for given in plan.inputs if given.tensor not in overwritten}
        # The cells whose pack is in scope.
        self.packed: set[Cell] = set()
        computes = (each for each in _definitions(plan.stages) if isinstance(each, Compute))
        self.host_numbers = {compute.target for compute in computes if rounding.is_host_number(compute)}
        # A number for each value that a trial nudges.
        self.sites: dict[Cell, int] = {}

    def keeps_in_float(self, operator: str, other: Any) -> bool:
        return operator in rounding.UNROUNDED and self.is_number(other)

    def is_number(self, arg: Any) -> bool:
        return not isinstance(arg, Cell) or arg in self.host_numbers

    def site(self, cell: Cell) -> int:
        return self.sites.setdefault(cell, len(self.sites))

    def operand(self, arg: Any, dtype: torch.dtype) -> str:
        return super().operand(arg, dtype).replace("gw::inf", "gw::inf()").replace("gw::nan", "gw::nan()")

    def expression(self, compute: Compute) -> str:
        operands = self.operand_texts(compute)
        if compute.operator in DIVISIONS and self.is_number(compute.operands["other"][0]):
            number, dtype = compute.operands["other"]
            inverse = f"gw::inverse<{ELEMENT_TYPES[dtype]}>({self.operand(number, torch.float64)})"
            return f"gw::mul({operands['self']}, {inverse})"
        text = rounding.spelled(compute.expression).format(**operands)
        return f"gw::nudged<{self.site(compute.target)}>(launch, {text})" if rounding.is_approximate(compute) else text

    def pack(self, cell: Cell) -> str:
        return f"{self.name(cell)}_pack"

    def kind(self, cell: Cell) -> str:
        return (STORAGE_TYPES if cell in self.operands else ELEMENT_TYPES)[cell.dtype]

    def access(self, verb: str, cell: Cell, place: str, *more: str) -> str:
        """A call of one of the header's loads or stores."""
        trip = ["trip"] if cell in self.sliced else []
        kind = f"{'const ' if cell in self.fixed else ''}{self.kind(cell)}"
        return f"gw::{verb}<{self.operands.index(cell)}, {kind}>({', '.join(['launch', place, *more, *trip])})"

    @contextlib.contextmanager
    def scope(self, *opening: str) -> Iterator[None]:
        before = set(self.packed)
        self.out.add(*opening[:-1])
        with self.out.nested(opening[-1], "}"):
            yield
        self.packed = before

    def over_columns(self) -> contextlib.AbstractContextManager[None]:
        return self.scope("for (gw::Place at = team.first(launch); team.has(at); team.advance(launch, at)) {")

    def load_packs(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            if cell.level is Level.element and cell in self.operands and cell not in self.packed:
                self.packed.add(cell)
                self.out.add(f"auto {self.pack(cell)} = {self.access('load', cell, 'at')};")

    def load_singles(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            if cell.level is not Level.element and cell in self.operands:
                self.define(cell, self.access("load_one", cell, "team.origin"))

    def take_numbers(self, values: list[Value], first: int, trip: str) -> None:
        for index, value in enumerate(values, first):
            self.out.add(f"const double {self.names[value]} = gw::number<{index}>(launch, {trip});")

    def elements(self, computes: list[Compute], stores: list[_Store]) -> None:
        """Takes a pack through `computes`. All of an element is read before any of it is stored."""
        own = {compute.target for compute in computes}
        reads = [cell for cell in _reads(computes, stores) if cell.level is Level.element and cell not in own]
        self.load_packs(reads)
        for place, _ in stores:
            if place not in self.packed:
                self.packed.add(place)
                self.out.add(f"gw::Pack<{self.kind(place)}> {self.pack(place)};")
        with self.out.nested("GW_EACH(k) {", "}"):
            for cell in reads:
                self.define(cell, f"{self.pack(cell)}[k]")
            self.computes(computes)
            self.out.add(*(f"{self.pack(place)}[k] = {self.as_stored(place, source)};" for place, source in stores))
        for place, _ in stores:
            if place in self.sums:
                self.out.add(f"{self.name(place)}_sum.take(launch, at, {self.pack(place)});")
            elif place in self.operands:
                self.out.add(f"{self.access('store', place, 'at', self.pack(place))};")

    def singles(self, definitions: list[Compute | Call]) -> None:
        """The values that have no columns, in order."""
        waiting: list[Compute] = []
        for each in definitions:
            if isinstance(each, Call):
                self.computes(waiting)
                waiting = []
                self.fold(each, _needed(definitions, each.reads))
            elif each.target.level is not Level.element:
                waiting.append(each)
        self.computes(waiting)

    def fold(self, call: Call, computes: list[Compute]) -> None:
        name, terms = self.name(call.target), Cell("terms", call.target.dtype, Level.element)
        self.out.add(f"gw::Total<gw::Fold::{call.name}, {self.kind(terms)}, {self.site(call.target)}> {name}_total;")
        with self.over_columns():
            self.elements(computes, [(terms, call.source)])
            self.out.add(f"{name}_total.take(launch, {self.pack(terms)});")
        self.define(call.target, f"{name}_total.of_team(launch)")

    def sweep(self, before: list[Stage], loop: Repeat, after: list[Stage]) -> None:
        inside, stores = _definitions(loop.stages), _stores(loop.stages)
        outside, last = _definitions([*before, *after]), [s for s in _stores(after) if s[0].level is Level.element]
        read = _reads(inside, stores)
        # The stages before the loop hand on all that later ones read of theirs.
        early = {each.target for each in _definitions(before) if each.target.level is Level.element}
        late = _needed([each for each in outside if each.target not in early], (source for _, source in last))
        first = _stores(before) + [(c, c) for c in dict.fromkeys([*read, *_reads(late, last)]) if c in early]
        self.elements(_needed(outside, (source for _, source in first)), first)
        self.load_packs(cell for cell in read if cell not in self.sliced)
        with self.scope("#pragma unroll 4", "for (int trip = 0; trip < int(launch.trips); ++trip) {"):
            self.take_numbers(self.plan.trip_numbers, len(self.plan.numbers), "trip")
            self.load_singles(cell for cell in read if cell in self.sliced)
            self.singles(inside)
            self.elements(_needed(inside, (source for _, source in stores)), stores)
        if last:
            self.elements(late, last)

    def function(self) -> None:
        plan, out = self.plan, self.out
        sizes = f"{len(self.operands)}, {len(plan.numbers) + len(plan.trip_numbers)}"
        loop = next((index for index, stage in enumerate(plan.stages) if isinstance(stage, Repeat)), None)
        straight = [stage for stage in plan.stages if not isinstance(stage, Repeat)]
        stores = _stores(straight)
        with out.nested(f"GW_KERNEL({NAME})(GW_ARGUMENT gw::Launch<{sizes}> launch) {{", "}"):
            out.add("const gw::Team team(launch);")
            if plan.group.row_dims:
                out.add("[[maybe_unused]] const gw::Index columns = launch.columns;")
            self.take_numbers(plan.numbers, 0, "0")
            read = _reads(_definitions(plan.stages), _stores(plan.stages))
            self.load_singles(cell for cell in read if cell not in self.sliced)
            self.singles(_definitions(straight))
            for place, source in stores:
                if place.level is not Level.element:
                    writer = "leads_row" if place.level is Level.row else "leads_all"
                    store = self.access("store_one", place, "team.origin", self.as_stored(place, source))
                    out.add(f"if (team.{writer}()) {store};")
            for cell in self.sums:
                details = f"{self.operands.index(cell)}, {self.kind(cell)}, {self.site(cell)}"
                out.add(f"gw::Sum<{details}> {self.name(cell)}_sum;")
            if loop is not None or any(place.level is Level.element for place, _ in stores):
                with self.over_columns():
                    self.columns(loop)
            out.add(*(f"{self.name(cell)}_sum.finish(launch, team);" for cell in self.sums))

    def columns(self, loop: int | None) -> None:
        stages = self.plan.stages
        if loop is not None and isinstance(repeat := stages[loop], Repeat):
            return self.sweep(stages[:loop], repeat, stages[loop + 1 :])
        stores = [store for store in _stores(stages) if store[0].level is Level.element]
        self.elements(_needed(_definitions(stages), (source for _, source in stores)), stores)


def cuda_kernel(plan: Plan) -> CudaKernel:
    writer = _Writer(plan)
    writer.function()
    exact = _exact_operands(plan, writer.operands)
    return CudaKernel(str(writer.out), exact, rounding.holds_under_autocast(plan.group))
