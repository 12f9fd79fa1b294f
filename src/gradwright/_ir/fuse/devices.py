"""Tensors on the CPU in code that runs on a GPU. A unit holds none, so most of the numbers among them move over."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..builder import Builder, rewritten
from ..facts import is_elementwise, name_of
from ..graph import Aten, Block, Call, If, Kind, Loop, Node, Value, values_in, walk
from ..passes.dead_code import prune
from ..typed.operators import aten
from .memory import Memory

_PLACED = (Kind.TENSOR, Kind.TENSORS, Kind.DEVICE)
# These may read a tensor on another device than their first argument's, and their result stays with that.
_BY_FIRST = ("copy", "fill", "view_as", "reshape_as", "expand_as")
_SAVING_NOTHING = ("add", "sub", "rsub", "to", "where", "eq", "ne", "lt", "le", "gt", "ge")


def _placed(arg: Any) -> list[Value]:
    return [value for value in values_in(arg) if value.kind in _PLACED]


class Elsewhere:
    """The tensors and devices of a block that may not be `device`'s. Of its parameters, those are `given`."""

    def __init__(self, block: Block, device: torch.device, given: Iterable[Value] = ()) -> None:
        self.device, self.values = device, set(given)
        before = None
        while device.type != "cpu" and before != (before := len(self.values)):
            for node in walk(block):
                self._visit(node)

    def has(self, arg: Any) -> bool:
        return arg != self.device if isinstance(arg, torch.device) else not self.values.isdisjoint(values_in(arg))

    def _flow(self, targets: Iterable[Value], *sources: Iterable[Any]) -> None:
        self.values.update(
            target for target, *given in zip(targets, *sources, strict=True) if any(map(self.has, given))
        )

    def _visit(self, node: Node) -> None:
        if isinstance(node, If):
            self._flow(node.results, node.then.results, node.orelse.results)
        elif isinstance(node, Loop):
            self._flow(node.body.params, node.args, node.body.results)
            self._flow(node.results, node.body.params)
        elif self._may_leave(node):
            self.values.update(_placed(node.results))

    def _may_leave(self, node: Node) -> bool:
        read = _placed(node.args)
        if isinstance(node, Call):
            inside = (Elsewhere(each.forward, self.device).has(each.outputs) for each in node.programs)
            return self.has(read) or any(inside)
        if not isinstance(node, Aten):
            return self.has(read) or name_of(node) in ("from_floats", "from_ints")
        if (named := node.named.get("device")) is not None:
            return self.has(named)
        if node.name == "type_as" or node.name in _BY_FIRST:
            return self.has(node.args[node.name == "type_as"])
        # As with `broadcast_tensors`, each of several results may stay with its own argument.
        has_several = [value.kind for value in node.results] != [Kind.TENSOR]
        return all(map(self.has, read)) or (has_several and self.has(read))


class _Mover:
    """Gives each number in a CPU tensor a twin on the GPU, and has that read wherever the result is the same."""

    def __init__(self, block: Block, elsewhere: Elsewhere) -> None:
        self.elsewhere, self.memory = elsewhere, Memory(block)
        self.tracked = {node.args[0] for node in walk(block) if name_of(node) == "requires_grad"}
        self.twins: dict[Value, Value] = {}
        # For an input: the number in it.
        self.numbers: dict[Value, Value] = {}
        # Those that an operator may save for its backward.
        self.saved: set[Value] = set()

    def is_fixed(self, value: Value) -> bool:
        return not (self.memory.is_written(value) or self.memory.is_exposed(value) or value in self.tracked)

    def _twin(self, value: Value, node: Aten, /, **changes: Any) -> Node:
        self.twins[value] = replace(value)
        return replace(node, args=tuple((node.named | changes).values()), results=[self.twins[value]])

    def take_input(self, builder: Builder, value: Value) -> None:
        self.numbers[value] = number = builder.prim("item_float", value)
        twin = builder.aten(aten.scalar_tensor.default, number, dtype=value.dtype, device=self.elsewhere.device)
        self.twins[value], twin.dtype = twin, value.dtype

    def rewrite(self, node: Node) -> Iterator[Node]:
        if not isinstance(node, Aten):
            yield node
        elif node.name == "scalar_tensor" and node.named["device"] is None and self.is_fixed(node.results[0]):
            yield from (node, self._twin(node.results[0], node, device=self.elsewhere.device))
        elif node.name == "to" and node.args[0] in self.twins and node.named.get("device") is None:
            yield node
            if self.is_fixed(node.results[0]):
                yield self._twin(node.results[0], node, self=self.twins[node.args[0]])
        else:
            yield (new := self._reading_twins(node))
            if node.name not in _SAVING_NOTHING:
                self.saved |= self.numbers.keys() & set(values_in(node.args)) - set(values_in(new.args))

    def _reading_twins(self, node: Aten) -> Node:
        others = [value for value in _placed(node.args) if not self.elsewhere.has(value)]
        # Beside 16-bit types, a number on the CPU keeps more of its digits.
        is_wide = all(value.dtype not in (torch.float16, torch.bfloat16) for value in _placed(node.args))
        if not (is_elementwise(node) and is_wide) or self.elsewhere.has(node.results or node.args[0]):
            return node
        # For a divisor or an exponent on the CPU, ATen has other formulas.
        if node.name.startswith(("div", "true_divide", "floor_divide", "pow")) and node.args[1] in self.twins:
            is_plain = node.op is aten.div.Tensor and node.args[1] in self.numbers and others[0].shape
            if is_plain and others[0].dtype in (torch.float32, torch.float64):
                return replace(node, op=aten.div.Scalar, args=(node.args[0], self.numbers[node.args[1]]))
            return node
        return replace(node, args=tuple(self.twins.get(a, a) if isinstance(a, Value) else a for a in node.args))


def with_numbers_moved(
    block: Block, device: torch.device, on_cpu: Collection[Value] = (), numbers: Iterable[Value] = ()
) -> tuple[Block, set[Value]]:
    """`on_cpu` are parameters. Of those, `numbers` hold one float and need no gradient.

    It also gives the ones that eager's backward may read, where ours has a copy.
    """
    if device.type == "cpu" or not block.nodes:
        return block, set()
    mover, start = _Mover(block, Elsewhere(block, device, on_cpu)), Builder(block.nodes[0].location)
    for value in filter(mover.is_fixed, numbers):
        mover.take_input(start, value)
    moved = rewritten(block, mover.rewrite)
    return prune(Block(moved.params, [*start.nodes, *moved.nodes], moved.results)), mover.saved
