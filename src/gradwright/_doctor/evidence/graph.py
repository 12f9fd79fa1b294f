"""A walk over an autograd graph."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node

# By the names that `operation` gives: those whose result shares its input's memory.
VIEWS = frozenset(
    (
        *("t", "transpose", "permute", "view", "unsafe_view", "reshape_alias", "expand", "squeeze", "unsqueeze"),
        *("select", "slice", "split", "split_with_sizes", "unbind", "diagonal", "unfold", "as_strided", "alias"),
        *("view_as_real", "view_as_complex", "conj"),
    )
)


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


@functools.lru_cache(maxsize=1024)
def _operation(name: str) -> str:
    stem = re.sub(r"Backward\d*$", "", name.rpartition("::")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower().removeprefix("native_")


def operation(node: Node) -> str:
    """`log_softmax` for a LogSoftmaxBackward0, and a Function's own name."""
    function = private.function_class(node)
    return str(function.__name__) if function else _operation(node.name())


def reach(starts: Iterable[Node], edges: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """`starts` and all that `edges` lead to from them, the nearest first."""
    found = dict.fromkeys(starts)
    pending = list(found)
    for node in pending:
        for other in edges(node):
            if other not in found:
                found[other] = None
                pending.append(other)
    return found


class Graph:
    """The nodes under some roots, the nearest first. With a `limit`, only about that many of the nearest."""

    def __init__(self, roots: Iterable[Node], limit: int | None = None) -> None:
        self.roots = list(roots)
        self.children: dict[Node, Sequence[Node]] = {}

        def edges(node: Node) -> Sequence[Node]:
            full = limit is not None and len(self.children) >= limit
            found = self.children[node] = () if full else children(node)
            return found

        reach(self.roots, edges)

    @functools.cached_property
    def parents(self) -> Mapping[Node, Sequence[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.children}
        for node, below in self.children.items():
            for child in below:
                found[child].append(node)
        return found

    @functools.cached_property
    def operations(self) -> list[Node]:
        """The nodes that aren't leaves, the oldest first."""
        return sorted((n for n in self.children if not private.is_leaf_node(n)), key=private.sequence_number)

    def under(self, starts: Iterable[Node], blocked: Callable[[Node], object] | None = None) -> dict[Node, None]:
        """The walk includes a blocked node, and nothing that is only behind it."""
        return reach(starts, lambda node: () if blocked and blocked(node) else self.children[node])

    def above(self, starts: Iterable[Node]) -> dict[Node, None]:
        return reach(starts, self.parents.__getitem__)


def leaves(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [node.variable for node in nodes if private.is_leaf_node(node)]
