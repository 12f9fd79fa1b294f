"""Writes a unit as one C++ file."""

from collections.abc import Collection

import torch

from ...._findings.text import Lines, printable
from ...._ir.graph import Call, walk
from ...._ir.text import identifier
from ...._ir.units import Unit
from ..libraries.library import UNNAMED, Library
from ..syntax import KINDS, literal, record, string
from .blocks import FunctionWriter
from .declarations import Declarations
from .generate import as_library, callee_definitions

_LAUNCHERS = {"AVX2": "with_avx2", "AVX512": "with_avx512"}


def _bits(indices: Collection[int]) -> str | None:
    return hex(sum(1 << index for index in indices)) if indices else None


def _description(unit: Unit) -> str:
    out = Lines("  ")
    with out.nested("const gw::Unit unit = {", "};"):
        out.add(f".name = {string(unit.name)},", f'.operator_name = "{UNNAMED}",')
        out.add(f".where = {string(unit.location.brief)},")
        with out.nested(".inputs = {", "},"):
            for index, value in enumerate(unit.inputs):
                flags = {"tracked": index in unit.tracked or None, "held": index in unit.held or None}
                out.add(record(name=string(f"{identifier(value.name)}_{index}"), kind=KINDS[value.kind], **flags))
        with out.nested(".outputs = {", "},"):
            for index, derivative in enumerate(unit.derivatives):
                if derivative is None:
                    out.add(record())
                    continue
                reaches = [i for i, grad in enumerate(derivative.block.results) if grad is not None]
                sets = {"reaches": reaches, "follows": derivative.follows, "spends": derivative.spends}
                out.add(record(backward=f"backward{index}", **{name: _bits(each) for name, each in sets.items()}))
        out.add(f".residuals = {len(unit.forward.results) - len(unit.derivatives)},", ".forward = forward,")
        if not unit.is_inert:
            calls = any(isinstance(node, Call) for node in walk(unit.plain))
            out.add(".plain = plain,", f".calls_functions = {literal(calls)},")
        if unit.device.type == "cuda":
            out.add(f".cuda_device = {unit.device.index},")
    return str(out)


def generate_unit(unit: Unit, *, for_this_cpu: bool = False) -> Library:
    """One that is `for_this_cpu` builds sooner, and must not be shipped."""
    launcher = _LAUNCHERS.get(torch.backends.cpu.get_cpu_capability()) if for_this_cpu else None
    declarations = Declarations(
        launcher=launcher or "vectorised", is_optimised=False, for_cuda=unit.device.type == "cuda"
    )
    definitions = [FunctionWriter(unit.forward, declarations).write("forward", is_backward=False)]
    for index, derivative in enumerate(unit.derivatives):
        if derivative is not None:
            writer = FunctionWriter(derivative.block, declarations)
            definitions.append(writer.write(f"backward{index}", is_backward=True))
    if not unit.is_inert:
        plain = FunctionWriter(unit.plain, declarations, is_rare=True).write("plain", is_backward=False)
        definitions += [*callee_definitions(declarations), plain]
    title = printable(f"The code around {unit.location.brief}")
    return as_library(unit.name, title, declarations, [*definitions, _description(unit)], "gw::register_unit(unit)")
