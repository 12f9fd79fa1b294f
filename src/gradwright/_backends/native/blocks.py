"""Writes forward or backward as a C++ function."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._findings.finding import Location
from ..._ir.effects import has_effect
from ..._ir.graph import Aten, Block, Guard, If, Kind, Loop, Node, Prim, Value, uses, values_in
from ..._ir.primitives import MATH
from ..._ir.text import Names
from ..._lines import Lines
from ..._passes.aliases import Aliases
from ..._torch_private import Overload, schema
from .fusion import Group, schedule
from .kernels import NAME, kernel_source, source_comment
from .syntax import SCALAR_TYPES, UNBOX, literal, string

# Each kernel adds to the time of the build, so a very long Function leaves its tail to ATen.
MAX_KERNELS = 48
_INFIX = {"add": "+", "sub": "-", "and": "&&", "or": "||"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Any other primitive is the runtime's function of its name.
_PRIMITIVES = {name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}
_PRIMITIVES |= {name: f"__builtin_{name}({{}})" for name in MATH}
_PRIMITIVES |= {name: f"gw::py::{name}({{}}, {{}})" for name in ("truediv", "mul", "floordiv", "mod", "min", "max")}
_PRIMITIVES |= {
    "neg": "-{}",
    "not": "!{}",
    "abs": "gw::py::abs({})",
    "pow": "__builtin_pow({}, {})",
    "float": "double({})",
    "floor": "gw::py::to_int(__builtin_floor({}))",
    "ceil": "gw::py::to_int(__builtin_ceil({}))",
    "round": "gw::py::to_int(__builtin_rint({}))",
    "int": "gw::py::to_int({})",
    "ints": "{}",
    "tensors": "{}",
}
_LISTS = {"int": "ints", "SymInt": "ints", "float": "floats", "bool": "bools", "Tensor": "tensors"}
_LISTS |= {"Optional[Tensor]": "optional_tensors"}
_LIST_PRIMITIVES = {"ints": "int", "from_ints": "int", "tensors": "Tensor", "from_floats": "float"}
_GRADIENTS = ["Tensor", "Tensor", "Optional[Tensor]", "", ""]


@dataclass
class Declarations:
    """What the functions of one file refer to."""

    operators: dict[Overload, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)

    def operator(self, op: Overload) -> str:
        name = "_".join(filter(None, ["aten", schema(op).name, schema(op).overload]))
        return self.operators.setdefault(
            op, name if name not in self.operators.values() else f"{name}_{len(self.operators)}"
        )

    def kernel(self, group: Group) -> str | None:
        text = kernel_source(group)
        if text not in self.kernels and len(self.kernels) < MAX_KERNELS:
            self.kernels[text] = f"kernel{len(self.kernels)}"
        return self.kernels.get(text)

    def __str__(self) -> str:
        lines = [
            f'const gw::Operator {name}("aten::{schema(op).name}", "{schema(op).overload}");'
            for op, name in self.operators.items()
        ]
        return "\n".join([*lines, "", *(text.replace(NAME, name) for text, name in self.kernels.items())])


def _reads(item: Node | Group) -> list[Value]:
    return [value for node in item.nodes for value in uses(node)] if isinstance(item, Group) else list(uses(item))


def _demand(items: Sequence[Node | Group], results: list[Any]) -> dict[Node | Group, frozenset[int]]:
    """For each item that only some of the gradients need: which."""
    everything = frozenset(index for index, result in enumerate(results) if result is not None)
    needed_by: dict[Value, frozenset[int]] = {}
    for index, result in enumerate(results):
        for value in values_in(result):
            needed_by[value] = needed_by.get(value, frozenset()) | {index}
    found = {}
    for item in reversed(items):
        always = isinstance(item, Node) and has_effect(item)
        needers = everything if always else frozenset().union(*(needed_by.get(value, ()) for value in item.results))
        for value in _reads(item):
            needed_by[value] = needed_by.get(value, frozenset()) | needers
        if needers != everything:
            found[item] = needers
    return found


class FunctionWriter:
    def __init__(self, block: Block, declarations: Declarations) -> None:
        self.root, self.declarations = block, declarations
        self.aliases, self.names, self.out = Aliases(block), Names(), Lines("  ")
        self.declared: set[Value] = set()
        self.location: Location | None = None

    def write(self, name: str, *, is_backward: bool) -> str:
        needed = ", const bool* needed" if is_backward else ""
        with self.out.nested(f"void {name}(const gw::Value* in, gw::Value* out{needed}) {{", "}"):
            for index, value in enumerate(self.root.params):
                kind = f"const {SCALAR_TYPES.get(value.kind, 'gw::Value&')}"
                self.out.add(f"{kind} {self.names[value]} = {self.unboxed(value, f'in[{index}]')};")
            items = schedule(self.root, self.aliases)
            self.items(items, self.root.results, _demand(items, self.root.results) if is_backward else {})
            for index, result in enumerate(self.root.results):
                if result is not None:
                    self.out.add(f"out[{index}] = {self.arg(result)};")
        return str(self.out)

    def unboxed(self, value: Value, expression: str) -> str:
        return f"{expression}.{UNBOX[value.kind]}()" if value.kind in UNBOX else expression

    def arg(self, arg: Any, element: str = "") -> str:
        if isinstance(arg, tuple):
            return f"gw::{_LISTS[element]}({{{', '.join(map(self.arg, arg))}}})"
        return self.names[arg] if isinstance(arg, Value) else literal(arg)

    def declare(self, values: Sequence[Value]) -> None:
        for value in values:
            if value not in self.declared:
                self.declared.add(value)
                self.out.add(f"{SCALAR_TYPES.get(value.kind, 'gw::Value')} {self.names[value]}{{}};")

    def assign(self, value: Value, expression: str) -> None:
        kind = "" if value in self.declared else f"{SCALAR_TYPES.get(value.kind, 'gw::Value')} "
        self.declared.add(value)
        self.out.add(f"{kind}{self.names[value]} = {expression};")

    def items(self, items: Sequence[Node | Group], kept: list[Any], demand: dict[Node | Group, frozenset[int]]) -> None:
        """Write `items`, freeing each of their tensors after its last use unless it is among `kept`."""
        last_use = {value: index for index, item in enumerate(items) for value in (*item.results, *_reads(item))}
        freed: dict[int, list[Value]] = {}
        for value in (value for item in items for value in item.results):
            if value.kind in (Kind.TENSOR, Kind.TENSORS) and value not in kept:
                freed.setdefault(last_use[value], []).append(value)
        for index, item in enumerate(items):
            with contextlib.ExitStack() as scopes:
                mode = (item.nodes[0] if isinstance(item, Group) else item).grad_mode
                sets_mode = (
                    mode is not None
                    and (isinstance(item, Group | Aten) or has_effect(item))
                    and not isinstance(item, Guard)
                )
                if item in demand or sets_mode:
                    self.declare(item.results)
                    test = " || ".join(f"needed[{i}]" for i in sorted(demand.get(item, ())))
                    scopes.enter_context(self.out.nested(f"if ({test}) {{" if test else "{", "}"))
                    self.out.add(*["gw::EnableGrad enable_grad;" if mode else "gw::NoGrad no_grad;"] * sets_mode)
                self.group(item) if isinstance(item, Group) else self.node(item)
            if index in freed and index + 1 < len(items):
                self.out.add(" = ".join([*(self.names[value] for value in freed[index]), "{};"]))

    def block(self, block: Block, targets: Sequence[Value]) -> None:
        self.items(schedule(block, self.aliases), block.results, {})
        pairs = [(t, r) for t, r in zip(targets, block.results, strict=True) if t is not r]
        # A loop's variables may trade places.
        copies = {r: Value(r.kind, name="previous") for _, r in pairs if any(r is t for t, _ in pairs)}
        for source, copy in copies.items():
            self.assign(copy, self.names[source])
        for target, result in pairs:
            self.assign(target, self.arg(copies.get(result, result)))

    def group(self, group: Group) -> None:
        kernel = self.declarations.kernel(group)
        self.declare(group.results)
        tests = []
        for value, dtype in dict.fromkeys(condition for step in group.steps for condition in step.conditions):
            name = self.names[value]
            subject = f"gw::dtype({name})" if value.kind is Kind.TENSOR else name
            tests.append(
                f'gw::device_is({name}, "cpu")' if value.kind is Kind.DEVICE else f"{subject} == {literal(dtype)}"
            )
        inputs, results = (", ".join(f"&{self.names[v]}" for v in values) for values in (group.inputs, group.results))
        numbers = ", ".join(f"double({self.names[value]})" for value in group.numbers)
        tests.append(f"gw::fused({kernel}, {{{inputs}}}, {{{numbers}}}, {{{results}}})")
        test = f"!({' && '.join(tests)})" if len(tests) > 1 else f"!{tests[0]}"
        self.location = None
        with self.out.nested(f"if ({test}) {{" if kernel else "{", "}"):
            self.items(group.nodes, group.results, {})

    def node(self, node: Node) -> None:
        if node.location != self.location:
            self.location = node.location
            self.out.add(source_comment(node.location))
        if isinstance(node, Aten):
            self.aten(node)
        elif isinstance(node, Prim):
            self.primitive(node)
        elif isinstance(node, Guard):
            self.out.add(f"gw::guard({self.arg(node.args[0])}, {string(node.failure)});")
        elif isinstance(node, If):
            self.declare(node.results)
            with self.out.nested(f"if ({self.arg(node.args[0])}) {{"):
                self.block(node.then, node.results)
            with self.out.nested("} else {", "}"):
                self.block(node.orelse, node.results)
        else:
            assert isinstance(node, Loop)
            for result, param, first in zip(node.results, node.body.params, node.args, strict=True):
                self.names.assign(param, self.names[result])
                self.assign(result, self.arg(first))
                self.declared.add(param)
            with self.out.nested(f"while ({self.names[node.results[0]]}) {{", "}"):
                self.block(node.body, node.body.params)

    def aten(self, node: Aten) -> None:
        elements = [formal.type.removeprefix("Optional[").partition("[")[2] for formal in schema(node.op).formals]
        elements = ["Optional[Tensor]" if e.startswith("Optional") else e.rstrip("]") for e in elements]
        call = f"{self.declarations.operator(node.op)}({{{', '.join(map(self.arg, node.args, elements))}}})"
        if len(node.results) == 1:
            self.assign(node.results[0], self.unboxed(node.results[0], call))
        elif node.results:
            self.declare(node.results)
            with self.out.nested("{", "}"):
                self.out.add(f"gw::Value results = {call};")
                for index, value in enumerate(node.results):
                    self.assign(value, self.unboxed(value, f"gw::get(results, {index})"))
        else:
            self.out.add(f"{call};")

    def primitive(self, node: Prim) -> None:
        elements = _GRADIENTS if node.name == "gradients" else [_LIST_PRIMITIVES.get(node.name, "")] * len(node.args)
        args = list(map(self.arg, node.args, elements))
        if node.name in ("mul", "floordiv", "mod", "min", "max") and node.results[0].kind is Kind.INT:
            args = [
                text if isinstance(arg, Value) else f"int64_t{{{text}}}"
                for arg, text in zip(node.args, args, strict=True)
            ]
        template = _PRIMITIVES.get(node.name)
        call = template.format(*args) if template else f"gw::{node.name}({', '.join(args)})"
        if node.results:
            self.assign(node.results[0], self.unboxed(node.results[0], call) if node.name == "get" else call)
        else:
            self.out.add(f"{call};")
