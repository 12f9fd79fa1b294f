"""Writes a kernel: the function that takes a tile through its stages, and its description for the runtime."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...._ir.graph import Value
from ..body import NAME, BodyWriter
from ..fusion.elementwise import SCALINGS
from ..fusion.groups import Level
from ..fusion.stages import Call, Cell, Pass, Plan, Repeat, Stage, flattened
from ..syntax import ELEMENT_TYPES, HALVES, STORAGE_TYPES, dtype_name, record

_COUNTS = {Level.scalar: "1", Level.row: "rows", Level.element: "count"}
_INDICES = {Level.scalar: "0", Level.row: "row", Level.element: "i"}
# How many trips an element takes in one go, with its state in registers, and the most operators that such a trip has.
_BATCH, _SHORT_TRIP = 4, 24
# The elements between two requests for memory.
_STRIP = 256


def _braces(items: Iterable[Any]) -> str | None:
    text = ", ".join(map(str, items))
    return f"{{{text}}}" if text else None


class _Writer(BodyWriter):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        stages = list(flattened(plan.stages))
        self.routines = sum(isinstance(stage, Call) and not stage.is_fold for stage in stages)
        self.read = dict.fromkeys(cell for stage in stages for cell in stage.reads)
        written = [stage.target for stage in stages if isinstance(stage, Call)]
        written += [place for stage in stages if isinstance(stage, Pass) for place, _ in stage.stores]
        self.scratch = [cell for cell in dict.fromkeys([*self.read, *written]) if cell not in self.operands]

    def keeps_in_float(self, operator: str, other: Any) -> bool:
        """A single number as a factor, whether or not it is a tensor."""
        return operator in SCALINGS and not (isinstance(other, Cell) and other.level is not Level.scalar)

    def array(self, cell: Cell) -> str:
        return f"{self.name(cell)}_tile"

    def point_at(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            kind = (ELEMENT_TYPES if cell.dtype in HALVES and cell in self.scratch else STORAGE_TYPES)[cell.dtype]
            where, among = ("scratch", self.scratch) if cell in self.scratch else ("operand", self.operands)
            self.out.add(f"auto* {self.array(cell)} = tile->{where}<{kind}>({among.index(cell)});")

    def take_numbers(self, values: list[Value], array: str) -> None:
        self.out.add(*(f"const double {self.names[value]} = {array}[{i}];" for i, value in enumerate(values)))

    def function(self) -> None:
        with self.out.nested(f"GW_INLINE void {NAME}_tile(gw::Tile* tile) {{", "}"):
            self.out.add("const int64_t rows = tile->rows, columns = tile->columns, count = rows * columns;")
            self.take_numbers(self.plan.numbers, "tile->numbers")
            self.point_at(cell for cell in self.operands + self.scratch if cell not in self.sliced)
            self.stages(self.plan.stages)

    def stages(self, stages: list[Stage]) -> None:
        for stage in stages:
            if isinstance(stage, Pass):
                self.one_pass(stage)
            elif isinstance(stage, Call):
                arrays = f"{self.array(stage.source)}, {self.array(stage.target)}"
                self.out.add(
                    f"gw::fold_rows(gw::Fold::{stage.name}, {arrays}, rows, columns);"
                    if stage.is_fold
                    else f"gw::apply(gw::Routine::{stage.name}, {arrays}, {_COUNTS[stage.target.level]});"
                )
            else:
                batched = self.can_batch(stage)
                if batched:
                    self.batches(stage)
                first = f"tile->trips / {_BATCH} * {_BATCH}" if batched else "0"
                header = f"for (int64_t trip = {first}; trip < tile->trips; ++trip) {{"
                with self.out.nested(header, "}"), self.trip("trip"):
                    self.out.add("tile->pace(count);")
                    self.stages(stage.stages)

    @contextlib.contextmanager
    def trip(self, number: str) -> Iterator[None]:
        self.out.add(f"{'const double* numbers = ' if self.plan.trip_numbers else ''}tile->enter({number});")
        self.take_numbers(self.plan.trip_numbers, "numbers")
        self.point_at(self.sliced)
        yield
        self.out.add("tile->leave();")

    def can_batch(self, loop: Repeat) -> bool:
        """Whether its trips differ in scalars only, and each takes an element through one short pass."""
        *before, last = loop.stages
        levels = [stage.level if isinstance(stage, Pass) else stage.target.level for stage in flattened(before)]
        return (
            isinstance(last, Pass)
            and len(last.computes) <= _SHORT_TRIP
            and all(cell.level is not Level.row for cell in last.reads)
            and all(level is Level.scalar for level in [*levels, *(cell.level for cell in self.sliced)])
        )

    def batches(self, loop: Repeat) -> None:
        """The whole batches of trips. Each first collects its scalars, and then makes one pass for all its trips."""
        *before, last = loop.stages
        assert isinstance(last, Pass)
        out, cells, states = self.out, [cell for cell in last.reads if cell.level is Level.scalar], dict(last.stores)
        scalars = {self.name(cell): ELEMENT_TYPES[cell.dtype] for cell in cells}
        scalars |= {self.names[value]: "double" for value in self.plan.trip_numbers}
        each_trip = f"for (int k = 0; k < {_BATCH}; ++k) {{"
        with out.nested(f"for (int64_t trip = 0; trip + {_BATCH} <= tile->trips; trip += {_BATCH}) {{", "}"):
            out.add(*(f"{kind} {name}_batch[{_BATCH}];" for name, kind in scalars.items()))
            with out.nested(each_trip, "}"), self.trip("trip + k"):
                self.stages(before)
                self.load(cells, Level.scalar)
                out.add(*(f"{name}_batch[k] = {name};" for name in scalars))
            with self.in_strips():
                self.load(list(dict.fromkeys([*last.reads, *states])), Level.element)
                out.add(f"#pragma GCC unroll {_BATCH}")
                with out.nested(each_trip, "}"):
                    out.add(*(f"{kind} {name} = {name}_batch[k];" for name, kind in scalars.items()))
                    self.computes(last.computes)
                    out.add(*(f"auto {self.name(state)}_next = {self.name(new)};" for state, new in states.items()))
                    out.add(*(f"{self.name(state)} = {self.name(state)}_next;" for state in states))
                for state in states:
                    self.store(state, state)

    @contextlib.contextmanager
    def in_strips(self) -> Iterator[None]:
        """A batch's loop over the elements. It stops now and then to ask for those of the next tile."""
        with self.out.nested(f"for (int64_t start = 0; start < count; start += {_STRIP}) {{", "}"):
            self.out.add(f"const int64_t end = gw::py::min(count, start + {_STRIP});")
            self.out.add(f"tile->pace({_BATCH} * (end - start));", "#pragma omp simd")
            with self.out.nested("for (int64_t i = start; i < end; ++i) {", "}"):
                yield

    def load(self, cells: list[Cell], level: Level) -> None:
        for cell in cells:
            if cell.level is level:
                self.define(cell, f"{self.array(cell)}[{_INDICES[level]}]")

    def store(self, place: Cell, source: Cell) -> None:
        self.out.add(f"{self.array(place)}[{_INDICES[place.level]}] = {self.as_stored(place, source)};")

    def one_pass(self, stage: Pass) -> None:
        reads, levels = stage.reads, {stage.level, *(cell.level for cell in stage.reads)}
        rows = "for (int64_t row = 0; row < rows; ++row) {"
        within_row = "for (int64_t i = row * columns; i < (row + 1) * columns; ++i) {"
        elements = within_row if Level.row in levels else "for (int64_t i = 0; i < count; ++i) {"
        with contextlib.ExitStack() as scopes:
            for level in sorted(levels):
                if level is stage.level and level is not Level.scalar:
                    self.out.add("#pragma omp simd")
                opening = {Level.scalar: "{", Level.row: rows, Level.element: elements}[level]
                scopes.enter_context(self.out.nested(opening, "}"))
                self.load(reads, level)
            self.computes(stage.computes)
            kept = [(compute.target, compute.target) for compute in stage.computes if compute.target in self.read]
            for place, source in kept + stage.stores:
                self.store(place, source)

    def description(self, launcher: str) -> None:
        plan, out = self.plan, self.out

        def level(cell: Cell) -> str | None:
            return None if cell.level is Level.element else f"gw::Level::{cell.level.name}"

        with out.nested(f"const gw::Kernel {NAME} = {{", "};"):
            out.add(f".run = gw::{launcher}<{NAME}_tile>,")
            with out.nested(".inputs = {", "},"):
                for given in plan.inputs:
                    out.add(
                        record(
                            dtype=dtype_name(given.cell.dtype),
                            level=level(given.cell),
                            read=None if given.cell in self.read else False,
                            sliced=True if given.part else None,
                            dim=given.part.dim if given.part else None,
                            stored=given.stored or None,
                        )
                    )
            with out.nested(".results = {", "},"):
                for output in plan.outputs:
                    assert output.tensor.dtype is not None
                    out.add(
                        record(
                            dtype=dtype_name(output.tensor.dtype),
                            level=level(output.cell),
                            form=None if output.form == "plain" else f"gw::Form::{output.form}",
                            dims=_braces(output.dims),
                            keepdim=output.keepdim or None,
                            like=_braces(output.cell.like),
                        )
                    )
            fields = {
                "spans": _braces(map(hex, plan.spans)),
                "row_dims": _braces(plan.group.row_dims),
                "scratch": len(self.scratch),
                "routines": self.routines,
                "largest_number": self.largest_number(),
            }
            out.add(*(f".{name} = {value}," for name, value in fields.items() if value))

    def largest_number(self) -> float | None:
        """The limit of the narrowest dtype that a number of the caller's is converted to."""
        passes = (stage for stage in flattened(self.plan.stages) if isinstance(stage, Pass))
        operands = (pair for stage in passes for each in stage.computes for pair in self.taken_as(each).values())
        dtypes = (dtype for arg, dtype in operands if isinstance(arg, Value) and dtype.is_floating_point)
        return min((torch.finfo(dtype).max for dtype in dtypes), default=None)


def kernel_source(plan: Plan, launcher: str) -> str:
    writer = _Writer(plan)
    writer.function()
    writer.description(launcher)
    return str(writer.out)
