"""Proves that a piece of state can't change what the next call computes, although the model looks at it.

Spiking layers keep their last potential, and start each sequence from `zeros_like` of it, made anew if the input has
another shape. Either way that is zeros of the input's shape.
"""

from typing import Any

from ..._ir.effects import has_effect
from ..._ir.graph import Aten, Block, If, Node, Prim, Value, uses, values_in, walk

_FILLS = {"zeros_like": 0, "ones_like": 1, "zeros": 0, "ones": 1, "new_zeros": 0, "new_ones": 1}
# A file fixes the dtype and device of all that it computes, and so of the state.
_TYPE_FACTS = ("dtype", "device", "is_floating_point", "is_complex")


class _Flow:
    def __init__(self, block: Block, state: Value) -> None:
        self.makers = {value: node for node in walk(block) for value in node.results}
        # The tensors that have the state's shape, and the numbers that come from it.
        self.shaped, self.numbers = {state}, set[Value]()
        # The tensors that may have the state's values.
        self.valued = {state}
        # The shapes that the state must be left in, with None for any size.
        self.required: list[tuple[int | None, ...]] = []

    def _prim(self, value: Any, name: str) -> Prim | None:
        node = self.makers.get(value) if isinstance(value, Value) else None
        return node if isinstance(node, Prim) and node.name == name else None

    def _shape(self, sizes: Any) -> Any:
        """What stands for a list of sizes: the tensor that it was read from, or else its items."""
        if made := self._prim(sizes, "sizes") or self._prim(sizes, "ints"):
            sizes = made.args[0]
        return tuple(sizes) if isinstance(sizes, list) else sizes

    def _filled(self, value: Any) -> tuple[Any, Any] | None:
        """The number in a tensor that is filled with one, and its shape."""
        node = self.makers.get(value)
        if not isinstance(node, Aten) or node.name not in _FILLS:
            return None
        return _FILLS[node.name], node.args[0] if node.name.endswith("_like") else self._shape(node.named["size"])

    def _comparison(self, condition: Any) -> tuple[Any, bool] | None:
        """The shape that the state's is compared with, and whether the condition says that they are equal."""
        if negated := self._prim(condition, "not"):
            inner = self._comparison(negated.args[0])
            return inner and (inner[0], not inner[1])
        compared = self._prim(condition, "same_ints")
        others = [shape for shape in map(self._shape, compared.args if compared else ()) if shape not in self.shaped]
        return (others[0], True) if len(others) == 1 else None

    def _agrees(self, made: Any, other: Any) -> bool:
        """Whether the shape `made` equals `other` wherever the state's does.

        A layer may compare with its input's shape, and make `(batch, width)`. That agrees if the state has that width.
        """
        if made == other or not isinstance(made, tuple):
            return bool(made == other)
        for dim, size in enumerate(made):
            item, read = self._prim(size, "get"), self._prim(size, "size")
            source = (self._shape(item.args[0]), item.args[1]) if item else read and read.args
            if type(size) is not int and source != (other, dim):
                return False
        self.required.append(tuple(size if type(size) is int else None for size in made))
        return True

    def _branch(self, node: If) -> bool:
        """Both sides must give tensors of the other shape, and equal ones unless only their shape is used."""
        comparison = self._comparison(node.args[0])
        if comparison is None or has_effect(node):
            return False
        other, on_equal = comparison
        equal, unequal = node.blocks if on_equal else node.blocks[::-1]
        if not all(map(self.follow, (*equal.nodes, *unequal.nodes))):
            return False
        for result, kept, made in zip(node.results, equal.results, unequal.results, strict=True):
            old, new = self._filled(kept), self._filled(made)
            if kept not in self.shaped or not self._agrees(new[1] if new else made, other):
                return False
            if not (old and new and old[0] == new[0]):
                self.valued.add(result)
        return True

    def follow(self, node: Node) -> bool:
        """Notes what `node` makes of the state. False if it may let the state reach a result."""
        used = [value for value in uses(node) if self.depends(value)]
        if not used or (isinstance(node, Prim) and node.name in _TYPE_FACTS):
            return True
        if isinstance(node, If):
            return self._branch(node)
        if isinstance(node, Aten) and node.name == "detach_" and self._filled(node.args[0]):
            return True
        is_shaped = used[0] in self.shaped or used[0] in self.numbers
        if isinstance(node, Prim) and node.name in ("sizes", "same_ints", "not"):
            is_shaped = any(value in self.shaped or value in self.numbers for value in used)
            self.numbers.update(node.results if is_shaped else ())
            return True
        if isinstance(node, Aten) and node.name in _FILLS and used == [node.args[0]]:
            # `new_zeros` takes only the dtype and device from its tensor.
            self.shaped.update(node.results if is_shaped and not node.name.startswith("new_") else ())
            return True
        return False

    def depends(self, value: Value) -> bool:
        return value in self.shaped or value in self.numbers or value in self.valued


def shapes_that_cannot_matter(block: Block, state: Value) -> list[tuple[int | None, ...]] | None:
    """The results of `block` are the same for any tensor as its parameter `state` that has all these shapes.

    None in a shape is any size. The result is None if the tensor may matter, whatever its shape.
    """
    flow = _Flow(block, state)
    is_proven = all(map(flow.follow, block.nodes)) and not any(map(flow.depends, values_in(block.results)))
    return flow.required if is_proven else None
