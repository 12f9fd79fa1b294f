"""Makes new IR: single nodes, copies of blocks, and blocks with some nodes replaced."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._findings.finding import Location
from .._torch_private.operators import Overload, schema
from .graph import Aten, Block, Depends, If, Kind, Loop, Node, Prim, Region, Value, values_in
from .primitives import PRIMITIVES


def with_blocks(node: Node, change: Callable[[Block], Block]) -> Node:
    """`node`, with `change` applied to each block that it has."""
    if isinstance(node, If):
        return replace(node, then=change(node.then), orelse=change(node.orelse))
    return replace(node, body=change(node.body)) if isinstance(node, Loop) else node


def rewritten(block: Block, rewrite: Callable[[Node], Iterable[Node]]) -> Block:
    """`block`, with each node at any depth replaced by those that `rewrite` gives for it."""
    nodes = (with_blocks(node, lambda inner: rewritten(inner, rewrite)) for node in block.nodes)
    return Block(block.params, [new for node in nodes for new in rewrite(node)], block.results)


def substituted(arg: Any, renamed: Mapping[Value, Any]) -> Any:
    if isinstance(arg, Value):
        return renamed.get(arg, arg)
    return type(arg)(substituted(item, renamed) for item in arg) if isinstance(arg, tuple | list) else arg


class Builder:
    """A list of new nodes, which all get one source line, grad mode and region."""

    def __init__(self, where: Location, grad_mode: bool | None = None, region: Region | None = None) -> None:
        self.where, self.grad_mode, self.region = where, grad_mode, region
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        node.grad_mode = None if node.blocks else self.grad_mode
        node.region = self.region
        self.nodes.append(node)

    def aten(self, op: Overload, *args: Any, kind: Kind = Kind.TENSOR, **named: Any) -> Value:
        """The last result of `op`, or its first argument if it works in place. Missing arguments get their defaults."""
        signature = schema(op)
        args += tuple(named.get(formal.name, formal.default) for formal in signature.formals[len(args) :])
        results = [] if signature.formals[0].written else [Value(kind) for _ in signature.returns]
        self.add(Aten(args, results, self.where, op))
        result: Value = results[-1] if results else args[0]
        return result

    def prim(self, name: str, *args: Any, kind: Kind | None = None) -> Value:
        """The result of a primitive. Its `kind` is by default the primitive's own, or else its first argument's."""
        primitive = PRIMITIVES[name]
        depends = max([primitive.reads or Depends.TYPES, *(value.depends for value in values_in(args))])
        result = Value(kind or primitive.kind or args[0].kind, depends)
        self.add(Prim(args, [result], self.where, name))
        return result

    def block(self, fill: Callable[["Builder"], Sequence[Any]]) -> Block:
        """A block for a branch. `fill` adds its nodes to the builder that it gets, and returns its results."""
        inner = Builder(self.where, self.grad_mode)
        results = list(fill(inner))
        return Block([], inner.nodes, results)

    def inline(self, block: Block, args: Sequence[Any]) -> list[Any]:
        """Adds a copy of `block` that reads `args` for its parameters, and returns the copy's results."""
        renamed = dict(zip(block.params, args, strict=True))
        self.copy(block.nodes, renamed)
        return list(_renamed(block.results, renamed))

    def copy(self, nodes: Sequence[Node], renamed: dict[Value, Any]) -> None:
        """Adds copies of `nodes` that read the values in `renamed`, which gains their results."""

        def copied(block: Block) -> Block:
            inner, params = Builder(self.where, self.grad_mode), _renamed(block.params, renamed)
            inner.copy(block.nodes, renamed)
            return Block(params, inner.nodes, _renamed(block.results, renamed))

        for node in nodes:
            new = replace(node, args=_renamed(node.args, renamed), results=_renamed(node.results, renamed))
            self.add(with_blocks(new, copied))


def _renamed(arg: Any, renamed: dict[Value, Any]) -> Any:
    """`arg` over the values in `renamed`. Any other value gets a new one there."""
    if isinstance(arg, Value):
        return renamed.setdefault(arg, replace(arg))
    return type(arg)(_renamed(item, renamed) for item in arg) if isinstance(arg, tuple | list) else arg
