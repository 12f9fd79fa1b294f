"""Compiled operators from other libraries, whose schemas seldom say which arguments they fill."""

from collections.abc import Sequence

import torch

from ..._ir.graph import Aten, Node, values_in
from ..._objects.state import identical
from ..._objects.trees import tensors_in

_FACTORIES = ("empty", "zeros", "ones", "full", "new_")


class WriteWatch:
    """Made before `node` runs on `examples`, which are its arguments."""

    def __init__(self, node: Aten, examples: Sequence[object]) -> None:
        self.node = node
        self.tensors = [[(tensor, tensor.detach().clone()) for tensor in tensors_in(arg)] for arg in examples]

    def filled(self, earlier: Sequence[Node]) -> tuple[int, ...]:
        """The positions of the arguments that have changed, and of the blank tensors among `earlier` results."""
        blank = {
            v for each in earlier if isinstance(each, Aten) and each.name.startswith(_FACTORIES) for v in each.results
        }
        with torch.no_grad():
            return tuple(
                position
                for position, (arg, pairs) in enumerate(zip(self.node.args, self.tensors, strict=True))
                if blank.intersection(values_in(arg)) or not all(identical(*pair) for pair in pairs)
            )
