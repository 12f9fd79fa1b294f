"""Turns a group into the stages of a kernel.

A stage is a run of arithmetic, a routine or a fold. The CPU makes a pass over a tile for each, and CUDA joins them up.
Each value is a `Cell`, defined once. An in-place operator only changes which cell a tensor stands for.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...._findings.finding import Location
from ...._ir.graph import Kind, Value
from ..syntax import HALVES
from .elementwise import Step
from .groups import Group, Level
from .reductions import Reduction
from .sweeps import Slice, Sweep

# In a span, it stands for a value with one element for each row.
ROW_SPAN = 1 << 63


@dataclass(eq=False)
class Cell:
    name: str
    dtype: torch.dtype
    level: Level
    # The inputs that decide its shape, as bits, and those that decide its layout.
    span: int = 0
    like: tuple[int, ...] = ()


@dataclass(eq=False)
class Input:
    cell: Cell
    tensor: Value
    part: Slice | None = None
    stored: bool = False


@dataclass(eq=False)
class Output:
    cell: Cell
    tensor: Value
    # As in the runtime's `Result`.
    form: str = "plain"
    dims: tuple[int, ...] = ()
    keepdim: bool = False


@dataclass(eq=False)
class Compute:
    """One elementwise step of a kernel, over cells in place of tensors."""

    target: Cell
    expression: str
    operands: dict[str, tuple[Any, torch.dtype]]
    dtype: torch.dtype
    exact: bool
    location: Location
    # As its step's, if it is one.
    operator: str = ""
    device: torch.device | None = None

    @property
    def reads(self) -> list[Cell]:
        return [arg for arg, _ in self.operands.values() if isinstance(arg, Cell)]


@dataclass(eq=False)
class Pass:
    """One sweep over a tile. It reads all of an element before it stores any, so a cell can be reused in place."""

    level: Level
    computes: list[Compute] = field(default_factory=list)
    # Pairs of a cell that is in memory, and what to put there.
    stores: list[tuple[Cell, Cell]] = field(default_factory=list)

    @property
    def reads(self) -> list[Cell]:
        """The cells that it takes from elsewhere."""
        own = {compute.target for compute in self.computes}
        wanted = [
            *(cell for compute in self.computes for cell in compute.reads),
            *(source for _, source in self.stores),
        ]
        return [cell for cell in dict.fromkeys(wanted) if cell not in own]


@dataclass(eq=False)
class Call:
    """A routine, or with `is_fold` a fold of each row."""

    target: Cell
    name: str
    source: Cell
    location: Location
    is_fold: bool = False

    @property
    def reads(self) -> list[Cell]:
        return [self.source]


@dataclass(eq=False)
class Repeat:
    stages: list["Stage"]


Stage = Pass | Call | Repeat


def flattened(stages: Iterable[Stage]) -> Iterator[Pass | Call]:
    for stage in stages:
        if isinstance(stage, Repeat):
            yield from flattened(stage.stages)
        else:
            yield stage


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _dtype(value: Value) -> torch.dtype:
    assert value.dtype is not None
    return value.dtype


class Plan:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.inputs: list[Input] = []
        self.outputs: list[Output] = []
        self.stages: list[Stage] = []
        # The numbers that stay the same, and those that each trip of a sweep has.
        self.numbers: list[Value] = []
        self.trip_numbers: list[Value] = []
        self._spans: set[int] = set()
        self._cells: dict[Value | Slice, Cell] = {}
        self._open = {level: Pass(level) for level in Level}
        self._sweep: Sweep | None = None
        last: list[tuple[Cell, Cell]] = []
        for member in group.members:
            if isinstance(member, Step):
                self._step(member, group.levels[member.target])
            elif isinstance(member, Sweep):
                self._repeat(member)
            elif member.target in group.levels:
                self._fold(member)
            elif member.target in group.results:
                source = self._whole(self._cell(member.source))
                form = "mean" if member.is_mean else "sum"
                last.append((self._output(member.target, source, form, member.dims, member.keepdim), source))
        for value in group.results:
            if value in group.levels:
                last.append((self._output(value, self._whole(self._cells[value])), self._cells[value]))
        for tensor in group.overwritten:
            given = self._input(tensor, Level.element)
            given.stored = True
            last.append((self._whole(given.cell), self._cells[tensor]))
        self._finish(last)

    @property
    def spans(self) -> list[int]:
        """For each value that must have the shape of the whole loop, the inputs that decide its shape."""
        everything = sum(1 << i for i, given in enumerate(self.inputs) if given.cell.level is not Level.scalar)
        return sorted(span for span in self._spans if span & everything != everything)

    def _whole(self, cell: Cell) -> Cell:
        if cell.level is Level.element:
            self._spans.add(cell.span)
        return cell

    def _place(self, tensor: Value) -> Value | Slice:
        return self._sweep.slices.get(tensor, tensor) if self._sweep else tensor

    def _cell(self, tensor: Value, level: Level = Level.element) -> Cell:
        place = self._place(tensor)
        return self._cells.get(place) or self._input(tensor, level if tensor.shape else Level.scalar).cell

    def _input(self, tensor: Value, level: Level) -> Input:
        place = self._place(tensor)
        whole, part = (place.base, place) if isinstance(place, Slice) else (place, None)
        for given in self.inputs:
            if (given.tensor, given.part, given.cell.level) == (whole, part, level):
                return given
        index = len(self.inputs)
        self.inputs.append(Input(Cell(whole.name, _dtype(tensor), level, 1 << index, (index,)), whole, part))
        return self.inputs[-1]

    def _output(self, tensor: Value, source: Cell, form: str = "plain", *details: Any) -> Cell:
        dtype = _widened(source.dtype) if form in ("sum", "mean") else source.dtype
        cell = Cell(tensor.name, dtype, source.level, like=source.like if form == "plain" else ())
        self.outputs.append(Output(cell, tensor, form, *details))
        return cell

    def _operand(self, arg: Any, level: Level) -> Any:
        if isinstance(arg, Value) and arg.kind is Kind.TENSOR:
            return self._cell(arg, level)
        if isinstance(arg, Value):
            numbers = self.trip_numbers if self._sweep and arg in self._sweep.inner else self.numbers
            if arg not in numbers:
                numbers.append(arg)
        return arg

    def _close(self, up_to: Level = Level.element) -> None:
        for level in Level:
            if level <= up_to and (self._open[level].computes or self._open[level].stores):
                self.stages.append(self._open[level])
                self._open[level] = Pass(level)

    def _finish(self, stores: list[tuple[Cell, Cell]]) -> None:
        for place, source in stores:
            self._open[place.level].stores.append((place, source))
        self._close()

    def _compute(self, compute: Compute) -> Cell:
        # What the expression doesn't name only lends its shape.
        compute.operands = {k: given for k, given in compute.operands.items() if f"{{{k}}}" in compute.expression}
        self._open[compute.target.level].computes.append(compute)
        return compute.target

    def _in_memory(self, argument: str, operands: dict[str, Any], level: Level, location: Location) -> Cell:
        """`argument` as an array of floats or doubles, which the stages so far have written."""
        source, dtype = operands["self"]
        is_stored_narrow = dtype in HALVES and any(source is given.cell for given in self.inputs)
        if argument != "{self}" or source.dtype is not dtype or source.level is not level or is_stored_narrow:
            made = Cell("argument", _widened(dtype), level)
            source = self._compute(Compute(made, argument, operands, made.dtype, True, location))
        if any(compute.target is source for compute in self._open[level].computes):
            self._close(level)
        cell: Cell = source
        return cell

    def _step(self, step: Step, level: Level) -> None:
        operands = {name: (self._operand(arg, level), dtype) for name, (arg, dtype) in step.operands.items()}
        for tensor in step.whole:
            self._whole(self._cell(tensor, level))
        target = Cell(step.target.name, _dtype(step.target), level)
        for tensor in step.tensors:
            target.span |= self._cell(tensor, level).span
        # A dense tensor has a say about every pair of dimensions, which leaves none to those after it.
        for cell in (self._cell(tensor, level) for tensor in step.layout_from):
            if cell.level is Level.element:
                target.like = tuple(dict.fromkeys(target.like + cell.like))
                if all(cell is not given.cell for given in self.inputs):
                    break
        if level is Level.row:
            target.span = ROW_SPAN
        self._cells[self._place(step.target)] = target
        if step.routines:
            result = self._in_memory(step.argument, operands, level, step.node.location)
            for routine in step.routines:
                made = Cell(routine, _widened(step.dtype), level, target.span, target.like)
                self.stages.append(Call(made, routine, result, step.node.location))
                result = made
            if step.expression == "{result}" and result.dtype is target.dtype:
                self._cells[self._place(step.target)] = result
                return
            operands["result"] = result, result.dtype
        self._compute(
            Compute(
                target, step.expression, operands, step.dtype, step.exact, step.node.location, step.name, step.device
            )
        )

    def _fold(self, reduction: Reduction) -> None:
        source, location = self._whole(self._cell(reduction.source)), reduction.node.location
        array = self._in_memory("{self}", {"self": (source, source.dtype)}, Level.element, location)
        result = Cell(reduction.fold, _widened(source.dtype), Level.row, ROW_SPAN)
        self.stages.append(Call(result, reduction.fold, array, location, is_fold=True))
        if reduction.is_mean or source.dtype in HALVES:
            target = Cell(reduction.target.name, source.dtype, Level.row, ROW_SPAN)
            expression = "{self} / columns" if reduction.is_mean else "{self}"
            result = self._compute(
                Compute(target, expression, {"self": (result, result.dtype)}, source.dtype, False, location)
            )
        self._cells[reduction.target] = result

    def _repeat(self, sweep: Sweep) -> None:
        # Each state by the tensor that it starts as, and those that stand for it at a trip's start and end, and after.
        rows = [(c.first, c.param, c.next, c.result) for c in sweep.carried] + [(v, v, v, v) for v in sweep.updated]
        firsts = [self._cell(first) for first, *_ in rows]
        states = [Cell(row[1].name, c.dtype, Level.element, c.span) for row, c in zip(rows, firsts, strict=True)]
        self._finish(list(zip(states, firsts, strict=True)))
        self._cells.update((row[1], state) for row, state in zip(rows, states, strict=True))
        outer, self.stages, self._sweep = self.stages, [], sweep
        for step in sweep.steps:
            self._step(step, Level.element if step.target.shape else Level.scalar)
        stores = [(state, self._whole(self._cells[row[2]])) for row, state in zip(rows, states, strict=True)]
        for given in self.inputs:
            if given.part in sweep.stored:
                given.stored = True
                stores.append((given.cell, self._cells[given.part]))
        for stack in sweep.stacks:
            item = self._whole(self._cells[stack.item])
            stores.append((self._output(stack.node.results[0], item, "stack", (stack.node.args[1],)), item))
        self._finish(stores)
        self.stages, self._sweep = [*outer, Repeat(self.stages)], None
        for row, (state, last) in zip(rows, stores, strict=False):
            self._cells[row[3]], state.span = state, last.span
