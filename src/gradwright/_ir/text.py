"""Names for values, and a canonical text of the IR for telling whether two programs are the same."""

import keyword
import re
from collections.abc import Iterable
from typing import Any

from .graph import Aten, Block, Call, Guard, Node, Prim, Value
from .program import Program


def identifier(text: str, fallback: str = "value") -> str:
    """`text` as an ASCII identifier with no leading, trailing or doubled underscore."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() and not keyword.iskeyword(name) else f"{fallback}_{name}".strip("_")


class Names:
    """Gives each value a name of its own, after the user's variable. The number keeps it clear of any keyword."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._names: dict[Value, str] = {}
        self._reserved = set(reserved)
        self._count = 0

    def fresh(self, hint: str) -> str:
        while True:
            self._count += 1
            name = f"{identifier(hint or 'v', 'v')}_{self._count}"
            if name not in self._reserved:
                return name

    def assign(self, value: Value, name: str) -> None:
        self._names[value] = name

    def __getitem__(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self.fresh(value.name)
        return self._names[value]


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def arg(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return f"%{self.numbers.setdefault(arg, len(self.numbers))}"
        return f"[{', '.join(map(self.arg, arg))}]" if isinstance(arg, tuple | list) else repr(arg)

    def node(self, node: Node) -> str:
        if isinstance(node, Aten):
            head = str(node.op)
        elif isinstance(node, Prim):
            head = node.name
        elif isinstance(node, Call):
            head = f"call {[program_text(program) for program in node.programs]}"
        else:
            head = f"guard {node.message!r}" if isinstance(node, Guard) else type(node).__name__.lower()
        mode = "" if node.grad_mode is None else f" grad={node.grad_mode}"
        inner = "".join(f"\n{self.block(block)}".replace("\n", "\n  ") for block in node.blocks)
        return f"{self.arg(node.results)} = {head} {self.arg(node.args)}{mode}{inner}"

    def block(self, block: Block) -> str:
        params = ", ".join(f"{self.arg(param)}: {param.kind.value}" for param in block.params)
        return "\n".join([f"({params})", *map(self.node, block.nodes), f"-> {self.arg(block.results)}"])


def block_text(block: Block) -> str:
    return _Printer().block(block)


def program_text(program: Program) -> str:
    p = program
    flags = (p.differentiable, p.saved, sorted(p.tracked), sorted(p.dirty), p.needs, p.materialize_grads)
    header = f"{p.name} {flags} {p.once_differentiable} {bool(p.nested_call)}"
    return f"{header}\nforward{block_text(p.forward)}\nbackward{block_text(p.backward)}"
