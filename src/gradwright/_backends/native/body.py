"""Writes what a kernel computes for one element. Each device's writer puts its own loops around that."""

import abc
from collections.abc import Iterable
from typing import Any

import torch

from ..._findings.text import Lines
from ..._ir.graph import Value
from ..._ir.text import Names
from .fusion.stages import Cell, Compute, Plan
from .syntax import ELEMENT_TYPES, HALVES, half_function, literal, source_comment

# Stands for the kernel's name, so that equal kernels have equal text.
NAME = "\0"


def _converted(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if source is target:
        return text
    if source is torch.bool:
        return f"gw::from_mask<{ELEMENT_TYPES[target]}>({text})"
    if ELEMENT_TYPES[source] != ELEMENT_TYPES[target]:
        text = f"{ELEMENT_TYPES[target]}({text})"
    return f"{half_function(target, 'round')}({text})" if target in HALVES else text


class BodyWriter(abc.ABC):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.out, self.names = plan, Lines("  "), Names()
        self.cell_names: dict[Cell, str] = {}
        # The cells that lie in tensors, in the order in which the runtime has those.
        self.operands = [given.cell for given in plan.inputs] + [output.cell for output in plan.outputs]
        self.sliced = [given.cell for given in plan.inputs if given.part]
        self.sliced += [output.cell for output in plan.outputs if output.form == "stack"]

    @abc.abstractmethod
    def keeps_in_float(self, operator: str, other: Any) -> bool:
        """Whether this device's ATen leaves the second operand unrounded, when it computes on 16-bit types."""

    def name(self, cell: Cell) -> str:
        if cell not in self.cell_names:
            self.cell_names[cell] = self.names.fresh(cell.name)
        return self.cell_names[cell]

    def is_narrow(self, cell: Cell) -> bool:
        """Whether it lies in memory as 16 bits. Within a kernel, halves stay floats."""
        return cell.dtype in HALVES and cell in self.operands

    def define(self, cell: Cell, stored: str) -> None:
        text = f"{half_function(cell.dtype, 'load')}({stored})" if self.is_narrow(cell) else stored
        self.out.add(f"{ELEMENT_TYPES[cell.dtype]} {self.name(cell)} = {text};")

    def as_stored(self, place: Cell, source: Cell) -> str:
        text = self.name(source)
        return f"{half_function(place.dtype, 'store')}({text})" if self.is_narrow(place) else text

    def taken_as(self, compute: Compute) -> dict[str, tuple[Any, torch.dtype]]:
        """Each operand, with the dtype that it is converted to."""
        operands = dict(compute.operands)
        other, dtype = operands.get("other", (None, None))
        if dtype in HALVES and self.keeps_in_float(compute.operator, other):
            operands["other"] = other, torch.float32
        return operands

    def operand(self, arg: Any, dtype: torch.dtype) -> str:
        if isinstance(arg, Cell):
            return _converted(self.name(arg), arg.dtype, dtype)
        if isinstance(arg, Value):
            return _converted(self.names[arg], torch.float64, dtype)
        text = f"{ELEMENT_TYPES[dtype]}({literal(arg)})"
        return _converted(text, torch.float32, dtype) if dtype in HALVES else text

    def operand_texts(self, compute: Compute) -> dict[str, str]:
        return {name: self.operand(*given) for name, given in self.taken_as(compute).items()}

    def expression(self, compute: Compute) -> str:
        return compute.expression.format(**self.operand_texts(compute))

    def computes(self, computes: Iterable[Compute]) -> None:
        location = None
        for compute in computes:
            if compute.location != location:
                self.out.add(source_comment(location := compute.location))
            text, target = self.expression(compute), compute.target
            if compute.dtype in HALVES and not compute.exact:
                text = _converted(text, torch.float32, compute.dtype)
            text = _converted(text, compute.dtype, target.dtype)
            self.out.add(f"{ELEMENT_TYPES[target.dtype]} {self.name(target)} = {text};")
