"""Writes the call of a Function that runs as Python."""

from ..._findings.text import Lines
from ..._ir.graph import Kind
from ..._ir.program import Opaque, Program
from ..._ir.text import identifier
from .source import TYPES, Namespace, literal, tuple_of

_AS_TENSOR = {
    Kind.TENSOR: "{}",
    Kind.FLOAT: "torch.tensor({}, dtype=torch.float64)",
    Kind.INT: "torch.tensor({}, dtype=torch.int64)",
    Kind.INTS: "torch.tensor({}, dtype=torch.int64)",
    Kind.BOOL: "torch.tensor({}, dtype=torch.bool)",
    Kind.DTYPE: "torch.zeros([], dtype={})",
    Kind.DEVICE: "torch.zeros([], device={})",
}


def define_python(program: Program, opaque: Opaque, space: Namespace) -> str:
    name, out = space.unique(identifier(program.name)), Lines("    ")
    kinds = {f"input{index}": value.kind for index, value in enumerate(program.inputs)}
    with out.nested(f"def {name}({', '.join(f'{param}: {TYPES[kind]}' for param, kind in kinds.items())}):"):
        args = ", ".join(_AS_TENSOR[kind].format(param) for param, kind in kinds.items())
        out.add(f"outputs = torch.ops.gradwright_python.apply({literal(opaque.call)}, [{args}])")
        out.add(f"return {tuple_of(f'outputs[{index}]' for index in range(len(program.outputs)))}")
    space.define(name, str(out))
    return name
