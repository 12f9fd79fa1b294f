"""Writes what is left of a region around its units as a Python function, and builds the units."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._backends.native.host.generate import generate
from ..._backends.native.host.units import generate_unit
from ..._backends.native.libraries import loading
from ..._backends.native.libraries.library import Library
from ..._findings.text import Lines
from ..._ir.fuse.memory import Memory
from ..._ir.graph import Aten, Block, Call, Guard, If, Kind, Loop, Node, Prim, Value, uses, values_in, walk
from ..._ir.interpret import GuardFailed, call_aten, choose
from ..._ir.passes.aliases import overwritten_by
from ..._ir.primitives import PRIMITIVES
from ..._ir.program import Program
from ..._ir.units import Fused
from ..._objects.state import TensorBackup
from ..._torch_private.operators import direct_call, schema

_INFIX = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "concat": "+"}
_PRIMITIVES = {name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()}
_PRIMITIVES |= {"not": "not {}", "get": "{}[{}]", "length": "len({})", "dtype": "{}.dtype", "sizes": "[*{}.shape]"}


class EagerRaises(GuardFailed):
    """The guard stands for an error of the user's own code."""


@dataclass(frozen=True)
class Code:
    # Takes a dict for the backups of the inputs that it overwrites, and then the block's parameters.
    run: Callable[..., Sequence[Any]]
    source: str
    libraries: dict[Node, Library]


def _function_call(programs: Sequence[Program], for_cuda: bool) -> Callable[..., Any]:
    native = functools.cache(lambda program: direct_call(loading.load(generate(program, for_cuda=for_cuda))))
    if len(programs) == 1 and not programs[0].needs:
        call: Callable[..., Any] = native(programs[0])
        return call
    return lambda *args: native(choose(programs, args))(*args)


class _Writer:
    """No text of the user's goes into the source: every constant is passed in by a name of ours."""

    def __init__(
        self, root: Block, libraries: dict[Node, Library], grad_enabled: bool, undone: Sequence[int], for_cuda: bool
    ) -> None:
        self.undone = {index: root.params[index] for index in undone}
        self.libraries, self.memory, self.out, self.for_cuda = libraries, Memory(root), Lines("    "), for_cuda
        self.names: dict[Value, str] = {}
        self.constants: dict[str, Any] = {"set_grad": torch.set_grad_enabled, "Backup": TensorBackup}
        self.callers_mode = self.mode = grad_enabled

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def arg(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return self.names.setdefault(arg, f"v{len(self.names)}")
        if isinstance(arg, tuple | list):
            return f"[{self.listed(arg)}]"
        return repr(arg) if arg is None or type(arg) in (int, bool) else self.constant(arg)

    def listed(self, args: Sequence[Any]) -> str:
        return ", ".join(map(self.arg, args))

    def set_mode(self, mode: bool | None) -> None:
        if (mode := self.callers_mode if mode is None else mode) != self.mode:
            self.out.add(f"set_grad({mode})")
            self.mode = mode

    def assign(self, targets: Sequence[Value], given: Sequence[Any]) -> None:
        self.out.add(f"{self.listed(targets)}, = {self.listed(given)}," if targets else "pass")

    def block(self, block: Block) -> None:
        last = {value: node for node in block.nodes for value in (*node.results, *uses(node))}
        dying = {value for node in block.nodes for value in node.results if value.kind in (Kind.TENSOR, Kind.TENSORS)}
        dying.difference_update(values_in(block.results))
        for node in block.nodes:
            self.node(node)
            if gone := [v for v in dict.fromkeys((*node.results, *uses(node))) if v in dying and last[v] is node]:
                self.out.add(f"del {self.listed(gone)}")
        self.set_mode(None)

    def node(self, node: Node) -> None:
        out = self.out
        if isinstance(node, Guard):
            error = self.constant(functools.partial(EagerRaises if node.mirrors_raise else GuardFailed, node.message))
            out.add(f"if not {self.arg(node.args[0])}: raise {error}()")
            return
        if isinstance(node, Fused | If | Loop) or any(v.kind is Kind.TENSOR for v in node.results) or not node.results:
            self.set_mode(None if node.blocks else node.grad_mode)
        if isinstance(node, If):
            for header, side in ((f"if {self.arg(node.args[0])}:", node.then), ("else:", node.orelse)):
                with out.nested(header):
                    self.block(side)
                    self.assign(node.results, side.results)
        elif isinstance(node, Loop):
            params = node.body.params
            self.assign(params, node.args)
            with out.nested(f"while {self.arg(params[0])}:"):
                self.block(node.body)
                self.assign(params, node.body.results)
            self.assign(node.results, params)
            out.add(f"del {self.listed(params)}")
        else:
            owners = {owner for value in overwritten_by(node) for owner in self.memory.aliases.owners(value)}
            for index, param in self.undone.items():
                if param in owners:
                    out.add(f"if {index} not in backups: backups[{index}] = Backup({self.arg(param)})")
            out.add(f"{self.listed(node.results)} = {self.call(node)}" if node.results else self.call(node))

    def call(self, node: Node) -> str:
        if isinstance(node, Prim) and node.name in _PRIMITIVES:
            return _PRIMITIVES[node.name].format(*(f"({self.arg(arg)})" for arg in node.args))
        if isinstance(node, Aten) and schema(node.op).returns == ("ScalarType",):
            return f"{self.constant(functools.partial(call_aten, node.op))}({self.arg(node.args)})"
        if isinstance(node, Aten):
            pairs = list(zip(schema(node.op).formals, node.args, strict=True))
            named = [
                f"{f.name}={self.arg(arg)}"
                for f, arg in pairs
                if f.keyword_only and (arg is not None or not f.has_default)
            ]
            given = [self.arg(arg) for formal, arg in pairs if not formal.keyword_only]
            return f"{self.constant(direct_call(node.op))}({', '.join(given + named)})"
        if isinstance(node, Prim):
            function = PRIMITIVES[node.name].run
        elif isinstance(node, Call):
            function = _function_call(node.programs, self.for_cuda)
        else:
            function = direct_call(loading.load(self.libraries[node]))
        return f"{self.constant(function)}({self.listed(node.args)})"


def libraries_of(block: Block) -> dict[Node, Library]:
    return {node: generate_unit(node.unit, for_this_cpu=True) for node in walk(block) if isinstance(node, Fused)}


def code_for(
    block: Block, libraries: dict[Node, Library], grad_enabled: bool, undone: Sequence[int], for_cuda: bool
) -> Code:
    """`undone` are the parameters that get a backup."""
    loading.load_all(libraries.values())
    writer = _Writer(block, libraries, grad_enabled, undone, for_cuda)
    with writer.out.nested(f"def region(backups, {writer.listed(block.params)}):"):
        writer.block(block)
        writer.out.add(f"return {writer.arg(block.results)}")
    exec(compile(str(writer.out), "<gradwright region>", "exec"), writer.constants)
    return Code(writer.constants["region"], str(writer.out), libraries)
