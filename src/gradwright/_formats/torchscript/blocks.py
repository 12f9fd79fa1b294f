"""Writes a block of the IR as TorchScript statements."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._findings.text import Lines
from ..._ir.effects import has_effect, written
from ..._ir.errors import Protected
from ..._ir.graph import Aten, Block, Call, Guard, If, Kind, Loop, Node, Prim, Value, values_in
from ..._ir.primitives import MATH
from ..._ir.text import Names
from ..._torch_private.operators import schema
from .source import literal, tuple_of

_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "and": "and", "or": "or"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "concat": "+", "same_ints": "=="}
_PRIMITIVES = {name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()}
_PRIMITIVES |= {name: f"math.{name}({{0}})" for name in (*MATH, "floor", "ceil")}
_PRIMITIVES |= {name: f"{name}({{0}})" for name in ("abs", "int", "float")}
_PRIMITIVES |= {name: f"{{0}}.{name}" for name in ("dtype", "device", "requires_grad", "data")}
_PRIMITIVES |= {
    name: f"{{0}}.{name}()" for name in ("dim", "numel", "is_floating_point", "is_complex", "is_contiguous")
}
_PRIMITIVES |= {
    "neg": "-{0}",
    "not": "not {0}",
    "pow": "math.pow({0}, {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "round": "int(round({0}))",
    "device_is": "{0}.type == {1}",
    "size": "{0}.size({1})",
    "sizes": "{0}.size()",
    "stride": "{0}.stride({1})",
    "item_float": "float({0})",
    "item_int": "int({0})",
    "item_bool": "bool({0})",
    "grad_enabled": "torch.is_grad_enabled()",
    # Each entry point has refused it already.
    "autocast_enabled": "False",
    "ints": "{0}",
    "tensors": "{0}",
    "length": "len({0})",
    "get": "{0}[{1}]",
    "slice": "{0}[{1}:{2}]",
    "is_same": "{0} is {1}",
    "log2": "float(torch.log2(torch.tensor({0}, dtype=torch.float64)))",
    "absent": "helpers.absent()",
    "from_floats": "torch.tensor({0}, dtype=torch.float64)",
    "from_ints": "torch.tensor({0}, dtype=torch.int64)",
    "mask_fill_": "helpers.mask_fill({0}, {1}, {0}.new_full([], {2}))",
    "gradients": "helpers.gradients({0}, {1}, {2}, {3}, {4})",
    "backward": "torch.autograd.backward({0}, {1}, {2}, {3})",
    "has_grad": "helpers.has_grad({0})",
    "grad_of": "{0}.grad",
}
_PRIMITIVES |= {
    name: f"helpers.{name}({{0}}, {{1}})"
    for name in ("expanded", "reduced", "broadcast_sizes", "summed_count", "dead_end")
}
_PRIMITIVES |= {name: f"helpers.{name}({{0}}, {{1}}, {{2}})" for name in ("transposed", "last_put", "summed_sizes")}
_PRIMITIVES["last_scattered"] = "helpers.last_scattered({0}, {1}, {2}, {3})"
_LIST_TYPES = {
    "transposed": ["List[Tensor]"] * 3,
    "last_put": ["", "List[Optional[Tensor]]"],
    "summed_sizes": ["", "List[int]"],
    "summed_count": ["", "List[int]"],
    "ints": ["List[int]"],
    "from_ints": ["List[int]"],
    "from_floats": ["List[float]"],
    "tensors": ["List[Tensor]"],
    "gradients": ["List[Tensor]", "List[Tensor]", "List[Optional[Tensor]]"],
    "backward": ["List[Tensor]", "List[Optional[Tensor]]"],
}


def _remark(node: Node) -> str:
    """An error in TorchScript quotes its line, so a comment there can name an assumption."""
    return f"  # {ascii(node.location.failure)[1:-1]}" if isinstance(node.location, Protected) else ""


class BlockWriter:
    """Writes IR nodes as TorchScript statements. `callee` names the function that stands for a `Call`."""

    def __init__(self, out: Lines, names: Names, callee: Callable[[Call], str] | None = None) -> None:
        self.out, self.names, self.callee = out, names, callee
        # The arguments of an operator under `no_grad`, while it is written.
        self._cut: set[Value] = set()
        # Spells a constant.
        self.literal: Callable[[Any], str] = literal

    def arg(self, arg: Any, list_type: str = "") -> str:
        if isinstance(arg, tuple):
            items = f"[{', '.join(map(self.arg, arg))}]"
            return items if arg and "Optional" not in list_type else f"annotate({list_type}, {items})"
        if type(arg) is float and arg.is_integer() and 1e10 <= abs(arg) < 1e17:
            return f"python_numbers.as_float({literal(int(arg))})"
        if not isinstance(arg, Value):
            return self.literal(arg)
        name = self.names[arg]
        if arg not in self._cut:
            return name
        return {Kind.TENSOR: f"{name}.data", Kind.TENSORS: f"[item.data for item in {name}]"}.get(arg.kind, name)

    def assign(self, targets: Sequence[Value], values: Sequence[Any]) -> None:
        if targets:
            self.out.add(f"{', '.join(self.names[t] for t in targets)} = {', '.join(map(self.arg, values))}")

    def refuse_autocast(self, params: Sequence[Value]) -> None:
        first = tuple(value for value in params if value.kind is Kind.TENSOR)[:1]
        self.out.add(f"helpers.refuse_autocast({self.arg(first, 'List[Tensor]')})")

    def nodes(self, block: Block) -> None:
        for node in block.nodes:
            if node.grad_mode is None or (
                not isinstance(node, Aten | Call) and not (isinstance(node, Prim) and has_effect(node))
            ):
                self.node(node)
            elif not node.grad_mode and isinstance(node, Aten) and not has_effect(node):
                # The optimiser merges equal operators whether or not one is under `no_grad`, so the inputs must differ.
                self._cut = set(values_in(node.args))
                self.node(node)
            else:
                with self.out.nested("with torch.no_grad():"):
                    if node.grad_mode:
                        self.out.add("torch.set_grad_enabled(True)")
                    elif isinstance(node, Aten):
                        self._cut = set(values_in(node.args)) - set(written(node))
                    self.node(node)
            self._cut = set()

    def node(self, node: Node) -> None:
        if isinstance(node, Guard):
            self.out.add(f"helpers.guard({self.arg(node.args[0])}, {literal(node.failure)})")
        elif isinstance(node, If):
            for opening, block in ((f"if {self.arg(node.args[0])}:", node.then), ("else:", node.orelse)):
                with self.out.nested(opening):
                    self.nodes(block)
                    self.assign(node.results, block.results) if node.results else self.out.add("pass")
        elif isinstance(node, Loop):
            self.assign(node.body.params, node.args)
            with self.out.nested(f"while {self.names[node.body.params[0]]}:"):
                self.nodes(node.body)
                self.assign(node.body.params, node.body.results)
            self.assign(node.results, node.body.params)
        elif isinstance(node, Call):
            assert self.callee is not None
            results = tuple_of(self.names[value] for value in node.results)
            self.out.add(f"{results} = {self.callee(node)}({', '.join(map(self.arg, node.args))}){_remark(node)}")
        else:
            results = ", ".join(self.names[value] for value in node.results)
            statement = f"{results} = {self.expression(node)}" if results else self.expression(node)
            self.out.add(statement + _remark(node))

    def expression(self, node: Node) -> str:
        if isinstance(node, Prim):
            types = [*_LIST_TYPES.get(node.name, ()), *[""] * len(node.args)]
            return _PRIMITIVES[node.name].format(*map(self.arg, node.args, types))
        assert isinstance(node, Aten)
        args = []
        for formal, arg in zip(schema(node.op).formals, node.args, strict=True):
            plain = formal.type[9:-1] if formal.type.startswith("Optional[") else formal.type
            text = self.arg(arg, plain.replace("SymInt", "int"))
            args.append(f"{formal.name}={text}" if formal.keyword_only else text)
        callee = f"aten.{node.name}" if node.op.namespace == "aten" else f"torch.ops.{node.name.replace('::', '.')}"
        return f"{callee}({', '.join(args)})"
