"""What branches and loops share: their blocks become graphs of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.effects import written
from ...._ir.graph import Block, If, Kind, Loop, Node, Value, free_values, values_in, walk
from ...._ir.passes.aliases import Aliases
from ...._torch_private import tracing as private
from .attempts import unexportable
from .flow import NEVER, Flow
from .gradients import without_gradient
from .memory import Cell, Content, Ref, parts_of
from .numbers import Held, hold, is_symbolic

if TYPE_CHECKING:
    from .replayer import Replayer


def inner_nodes(node: Node) -> list[Node]:
    return [inner for block in node.blocks for inner in walk(block)]


def is_shared(replayer: Replayer, node: Node) -> bool:
    """A result gets memory of its own. That shows if eager's has another name too, and one of them is overwritten."""
    root, nodes = replayer.root, list(walk(replayer.root))
    inside = inner_nodes(node)
    start = nodes.index(node) + 1
    later = nodes[start + len(inside) :] if isinstance(node, If) else nodes[start:]
    if any(isinstance(outer, Loop) and node in walk(outer.body) for outer in nodes[: start - 1]):
        later = nodes
    overwritten = [value for each in later for value in written(each)]
    if not overwritten:
        return False
    own = {v for each in nodes[start - 1 :] for v in (*each.results, *(p for b in each.blocks for p in b.params))}
    read = {*root.params, *values_in(root.results), *(value for each in later for value in values_in(each.args))}
    aliases = Aliases(root)
    return any(aliases.overlap(each, overwritten) and aliases.overlap(each, [*read - own]) for each in node.results)


def check_unshared(replayer: Replayer, node: Node) -> None:
    if is_shared(replayer, node):
        raise unexportable("a tensor that it may hand on is overwritten", node.location, "Clone that tensor here.")


def as_tensor(replayer: Replayer, node: Node, value: Any) -> torch.Tensor:
    if isinstance(value, Ref):
        return replayer.tensors(value)  # type: ignore[no-any-return]
    if not isinstance(value, Held | int | float) and not is_symbolic(value):
        raise unexportable("it changes something that is neither a tensor nor a number", node.location)
    return hold(value).tensor


def from_tensor(replayer: Replayer, value: Value, tensor: torch.Tensor, flow: Flow) -> Any:
    return replayer.memory.new(tensor, flow) if value.kind is Kind.TENSOR else Held(tensor)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The operators for control flow want equal strides, and results that are not inputs."""
    return tensor.clone(memory_format=torch.contiguous_format)


def check_alike(node: Node, first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    for a, b in zip(first, second, strict=True):
        examples = [[private.example_of(size) for size in tensor.shape] for tensor in (a, b)]
        if a.dtype is not b.dtype or examples[0] != examples[1] or a.shape != b.shape:
            raise unexportable("the shape or dtype of a tensor depends on the way through it", node.location)


class Enclosure:
    """Traces the blocks of a node, through which no gradient passes, as graphs of their own."""

    def __init__(self, replayer: Replayer, node: Node) -> None:
        self.replayer, self.node = replayer, node
        parts = list(
            {id(part): part for part in parts_of([replayer.values[value] for value in free_values(node)])}.values()
        )
        self.cells = [part for part in parts if isinstance(part, Cell)]
        # A condition on sizes that is computed outside is decided as in the example.
        self.others: list[Any] = [part for part in parts if isinstance(part, torch.Tensor | torch.SymInt)]
        self.contents = [self.content(replayer, cell) for cell in self.cells]

    def packed(self) -> list[Any]:
        """`others`, with each size as the length of an empty tensor. Export fails on a size that turns out fixed."""
        return [torch.zeros((part, 0)) if self._is_size(part) else part for part in self.others]

    def unpacked(self, parts: Sequence[Any]) -> list[Any]:
        return [part.size(0) if self._is_size(own) else part for own, part in zip(self.others, parts, strict=True)]

    @staticmethod
    def _is_size(part: Any) -> bool:
        return isinstance(part, torch.SymInt) and private.is_certain(part >= 0)

    def content(self, replayer: Replayer, cell: Cell) -> torch.Tensor:
        tensor, flow = replayer.memory.contents[cell]
        return without_gradient(tensor) if replayer.matters(flow) else tensor

    def trace(self, block: Block, carried: Sequence[torch.Tensor] = ()) -> tuple[Any, list[Cell], list[torch.Tensor]]:
        """A graph from `carried`, `contents` and `others` to the results and contents, the cells that it overwrites,
        and the examples of what it returns."""
        replayer = self.replayer
        inner = replace(replayer, memory=replayer.memory.fork(), values=dict(replayer.values), taken=None, nested=True)
        inner.differentiable = inner.autograd_runs = False
        inner.values.update(
            {v: bool(flag) for v in free_values(self.node) if type(flag := inner.values[v]) is torch.SymBool}
        )
        with private.unrecorded():
            given = [torch.empty_like(tensor) for tensor in (*carried, *self.contents)]
        for cell, tensor in zip(self.cells, given[len(carried) :], strict=True):
            inner.memory.contents[cell] = Content(tensor, replayer.memory.contents[cell].flow)
        before, returned = inner.memory.fork(), []

        def run() -> list[torch.Tensor]:
            params = [from_tensor(inner, v, t, NEVER) for v, t in zip(block.params, given, strict=False)]
            results = [as_tensor(inner, self.node, result) for result in inner.block(block, params)]
            returned.extend([*results, *(inner.memory.values(cell) for cell in self.cells)])
            return returned

        graph = private.subgraph(run, [*given, *self.others])
        return graph, inner.memory.changed(before), returned

    def store(self, cells: Sequence[Cell], tensors: Sequence[torch.Tensor]) -> None:
        for cell, tensor in zip(cells, tensors, strict=True):
            old = self.replayer.memory.contents[cell]
            self.replayer.memory.contents[cell] = Content(self.replayer.keeping_gradient(old, tensor), old.flow)


def passes_gradient(replayer: Replayer, node: Node, args: Sequence[Any]) -> bool:
    return replayer.matters(replayer.flow([*args, *(replayer.values[value] for value in free_values(node))]))


def is_decided(condition: Any) -> bool:
    if not is_symbolic(condition):
        return type(condition) is bool
    return private.is_certain(condition) or private.is_certain(torch.sym_not(condition))
