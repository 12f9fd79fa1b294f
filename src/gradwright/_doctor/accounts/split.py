"""A loss as the sum of its terms."""

from dataclasses import dataclass

from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..._torch_private.training import result_size
from ..evidence.graph import VIEWS, Graph, operation, reach

_SUMS = {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "to_copy", "clone", *VIEWS}
_SCALINGS = {"mul", "div"}


@dataclass(frozen=True)
class Split:
    # The nodes that only add scalars up and scale them, from the loss down, and the nodes that they lead to.
    sums: list[Node]
    terms: list[Node]


def _only_adds(graph: Graph, node: Node) -> bool:
    below = graph.children[node]
    if private.is_leaf_node(node) or private.function_class(node):
        return False
    if operation(node) not in _SUMS and not (operation(node) in _SCALINGS and len(below) == 1):
        return False
    return all(result_size(child) == 1 or (operation(child) == "stack" and _only_adds(graph, child)) for child in below)


def split(graph: Graph) -> Split:
    nodes = reach(graph.roots, lambda node: graph.children[node] if _only_adds(graph, node) else ())
    sums = [node for node in nodes if _only_adds(graph, node)]
    return Split(sums, sorted(set(nodes).difference(sums), key=private.sequence_number))
