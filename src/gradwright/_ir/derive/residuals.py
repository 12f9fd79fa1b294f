"""Chooses what forward keeps for backward, and what backward computes again. That is a minimum cut, by bytes."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from ..graph import Block, Node, Value, used_in, values_in
from ..passes.dead_code import prune
from ..typed.builder import is_tensor
from ..typed.nodes import Known
from ..typed.operators import REDUCTIONS, is_view

# What a tensor costs besides its elements.
_OVERHEAD = 64


def bytes_of(value: Value) -> int:
    assert value.dtype is not None
    return math.prod(value.shape) * value.dtype.itemsize + _OVERHEAD


def _is_costly(node: Node) -> bool:
    return isinstance(node, Known) and node.name in (*REDUCTIONS, "linear", "mm") and "other" not in node.named


def split(nodes: Sequence[Node], late: Iterable[Value]) -> tuple[list[Node], list[Node]]:
    """The nodes that could run before `late` are known, and the others."""
    waiting, early, rest = set(late), [], []
    for node in nodes:
        if waiting.isdisjoint(values_in(node.args)):
            early.append(node)
        else:
            rest.append(node)
            waiting.update(node.results)
    return early, rest


def needed_for(nodes: Sequence[Node], values: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
    return prune(Block([], [node for node in nodes if not any(v in given for v in node.results)], list(values))).nodes


def free_in(nodes: Sequence[Node], results: Iterable[object] = ()) -> list[Value]:
    """What `nodes` and `results` read, and `nodes` don't define."""
    block = Block([], list(nodes), list(results))
    own: set[Value] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        own.update(node.results, *(inner.params for inner in node.blocks))
        pending += [each for inner in node.blocks for each in inner.nodes]
    return [value for value in dict.fromkeys(used_in(block)) if value not in own]


def cheapest(
    nodes: Sequence[Node], wanted: Sequence[Value], cost: Callable[[Value], int], free: Collection[Value]
) -> list[Value]:
    """The tensors to keep, so that `nodes` can give those that are `wanted` again. Those in `free` are kept anyway."""
    # Slow to import.
    import networkx

    nodes = needed_for(nodes, wanted, free)
    makers = {node.results[0]: node for node in nodes}
    tensors = [value for value in (*free_in(nodes, wanted), *makers) if is_tensor(value) and value not in free]
    if not tensors:
        return []
    graph = networkx.DiGraph()
    graph.add_nodes_from(("forward", "backward"))
    numbers = {value: index for index, value in enumerate(tensors)}
    # Each tensor is an edge, from its even vertex to its odd one. An edge with no capacity can't be cut.
    for value, index in numbers.items():
        maker = makers.get(value)
        graph.add_edge(2 * index, 2 * index + 1, **({} if maker and is_view(maker) else {"capacity": cost(value)}))
        if maker is None or _is_costly(maker):
            graph.add_edge("forward", 2 * index)
        else:
            graph.add_edges_from((2 * numbers[arg] + 1, 2 * index) for arg in values_in(maker.args) if arg in numbers)
    graph.add_edges_from((2 * numbers[value] + 1, "backward") for value in wanted if value in numbers)
    _, (_, later) = networkx.minimum_cut(graph, "forward", "backward")
    return [value for value, index in numbers.items() if 2 * index not in later and 2 * index + 1 in later]
