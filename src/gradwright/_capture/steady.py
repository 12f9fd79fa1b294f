"""Values that follow from a model's weights alone, such as a quantiser's scales.

Code that we can't record, such as NumPy's, may have those. What it makes of them goes into the file as constants, with
a guard on the values that it got. That guard alone makes it right. This module only finds out whether it will hold.
"""

from collections.abc import Iterable

from .._ir.effects import is_random
from .._ir.graph import Block, Depends, Kind, Node, Value, uses, walk
from .._ir.passes.aliases import overwritten_by, sources


def _is_fixed_by_types(value: Value) -> bool:
    return value.kind in (Kind.DTYPE, Kind.DEVICE) or (value.kind is not Kind.TENSOR and value.depends is Depends.TYPES)


def origins(value: Value, blocks: Iterable[Block]) -> set[Value] | None:
    """The parameters that `value` is computed from. None if random numbers go into it too."""
    nodes: list[Node] = [node for block in blocks for node in block.nodes]
    wanted, made = {value}, set[Value]()
    views = {result: sources(node) for node in nodes if not node.blocks for result in node.results}
    for node in reversed(nodes):
        inside = list(walk(Block(nodes=[node])))
        written = [target for each in inside for target in overwritten_by(each)]
        for target in written:
            written += views.get(target, ())
        if not wanted.isdisjoint([*node.results, *written]):
            if any(map(is_random, inside)):
                return None
            made.update(result for each in inside for result in each.results)
            made.update(param for each in inside for block in each.blocks for param in block.params)
            wanted.update(read for read in uses(node) if not _is_fixed_by_types(read))
    return wanted - made
