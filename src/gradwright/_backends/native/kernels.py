"""Writes the loop of a fused group."""

from typing import Any

import torch

from ..._findings.finding import Location
from ..._ir.graph import Value
from ..._ir.text import Names
from ..._lines import Lines, printable
from .fusion import Group
from .syntax import ELEMENT_TYPES, STORAGE_TYPES, dtype_name, literal

# Stands for the kernel's name, so that equal kernels have equal text.
NAME = "\0"


def source_comment(location: Location) -> str:
    return "// " + printable(f"{location.brief}: {location.text}")


def _dtype(value: Value) -> torch.dtype:
    assert value.dtype is not None
    return value.dtype


def kernel_source(group: Group) -> str:
    names, out = Names(), Lines("  ")
    inputs, results = group.inputs, group.results

    def operand(arg: Any, dtype: torch.dtype) -> str:
        text = names[arg] if isinstance(arg, Value) else literal(arg)
        same = isinstance(arg, Value) and (arg.dtype or torch.float64) is dtype
        if isinstance(arg, Value) and arg.dtype is torch.bool and not same:
            return f"gw::from_mask<{ELEMENT_TYPES[dtype]}>({text})"
        return text if same else f"{ELEMENT_TYPES[dtype]}({text})"

    with out.nested(f"GW_LOOP void {NAME}_loop(void* const* data, const double* numbers, int64_t count) {{", "}"):
        for index, value in enumerate(group.numbers):
            out.add(f"const double {names[value]} = numbers[{index}];")
        for index, value in enumerate(inputs):
            pointer = f"static_cast<const {STORAGE_TYPES[_dtype(value)]}*>(data[{index}])"
            if value.shape:
                out.add(f"const auto* {names[value]}_in = {pointer};")
            else:
                out.add(f"const {ELEMENT_TYPES[_dtype(value)]} {names[value]} = *{pointer};")
        for index, value in enumerate(results, len(inputs)):
            out.add(f"auto* {names[value]}_out = static_cast<{STORAGE_TYPES[_dtype(value)]}*>(data[{index}]);")
        out.add("#pragma omp simd")
        with out.nested("for (int64_t i = 0; i < count; ++i) {", "}"):
            out.add(*(f"{ELEMENT_TYPES[_dtype(v)]} {names[v]} = {names[v]}_in[i];" for v in inputs if v.shape))
            location = None
            for step in group.steps:
                if step.node.location != location:
                    out.add(source_comment(location := step.node.location))
                expression = step.expression.format(**{name: operand(*given) for name, given in step.operands.items()})
                declaration = "" if step.in_place else f"{ELEMENT_TYPES[_dtype(step.target)]} "
                out.add(f"{declaration}{names[step.target]} = {expression};")
            out.add(*(f"{names[value]}_out[i] = {names[value]};" for value in results))
    operands = ", ".join(f"{{{dtype_name(_dtype(v))}{'' if v.shape else ', true'}}}" for v in inputs)
    with out.nested(f"const gw::Kernel {NAME} = {{", "};"):
        out.add(f".loop = {NAME}_loop,", f".inputs = {{{operands}}},")
        out.add(f".outputs = {{{', '.join(dtype_name(_dtype(value)) for value in results)}}},")
        out.add(f".spans = {{{', '.join(map(bin, group.spans()))}}},")
    return str(out)
