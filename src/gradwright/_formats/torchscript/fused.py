"""Writes a trace once more, with units in it, as a function that a native file tries first.

That function gives up where one of its assumptions fails, and the file then runs the plain trace. So it is written only
for a trace that changes nothing before it returns.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..._backends.native.host.units import generate_unit
from ..._backends.native.libraries import loading
from ..._findings.text import Lines
from ..._ir.effects import draws, has_effect
from ..._ir.facts import changes_view, name_of, runs_autograd
from ..._ir.fuse.fuse import fuse
from ..._ir.fuse.memory import Memory
from ..._ir.graph import Block, Call, Guard, Kind, Node, used_in, walk
from ..._ir.text import Names
from ..._ir.units import Fused
from .blocks import BlockWriter
from .source import TYPES, Namespace, tuple_of

# A model with more kinds of unit would take too long to build.
MAX_LIBRARIES = 24
# The fused code is made for one answer to these, or doesn't follow what they do.
_EXCLUDED = ("grad_enabled", "backward", "has_grad", "grad_of", "retain_grad")


class _Writer(BlockWriter):
    operators: dict[Node, str]

    def node(self, node: Node) -> None:
        if isinstance(node, Guard):
            self.out.add(f"if not {self.arg(node.args[0])}:", "    return None")
        elif isinstance(node, Fused):
            results, args = ", ".join(self.names[value] for value in node.results), ", ".join(map(self.arg, node.args))
            self.out.add(f"{results} = torch.ops.gradwright.{self.operators[node]}({args})")
        else:
            super().node(node)


def _can_start_over(block: Block) -> bool:
    nodes = list(walk(block))
    # TorchScript crashes on a `with` beside an early `return`.
    sets_mode = any(node.grad_mode is not None and has_effect(node) and not isinstance(node, Guard) for node in nodes)
    is_unusual = any(runs_autograd(node) or name_of(node) in _EXCLUDED or changes_view(node) for node in nodes)
    return not (sets_mode or is_unusual or draws(block) or Memory(block).written_inputs)


def define_fused(block: Block, examples: Sequence[Any], callee: Callable[[Call], str], space: Namespace) -> str | None:
    """The name of a function from the block's parameters to its results, or to None. None if there is no gain."""
    if not block.results or not _can_start_over(block):
        return None
    fused = fuse(block, examples, is_certain=False).block
    libraries = {node: generate_unit(node.unit) for node in walk(fused) if isinstance(node, Fused)}
    if not 0 < len(set(libraries.values())) <= MAX_LIBRARIES:
        return None
    loading.load_all(libraries.values())
    name, out, names = space.unique("fused"), Lines("    "), Names()
    writer = _Writer(out, names, callee)
    writer.operators = {node: library.operator for node, library in libraries.items()}
    params = ", ".join(f"{names[value]}: {TYPES[value.kind]}" for value in block.params)
    returns = ", ".join(TYPES[value.kind] for value in block.results)
    with out.nested(f"def {name}({params}) -> Optional[Tuple[{returns}]]:"):
        used = set(used_in(block))
        if tensors := [names[value] for value in block.params if value.kind is Kind.TENSOR and value in used]:
            out.add(f"if not ({' and '.join(f'{tensor}.is_cpu' for tensor in tensors)}):", "    return None")
        writer.nodes(fused)
        out.add(f"return {tuple_of(map(writer.arg, fused.results))}")
    space.define(name, str(out))
    return name
