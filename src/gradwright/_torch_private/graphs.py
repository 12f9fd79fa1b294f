"""Editing TorchScript graphs."""

from collections.abc import Sequence
from typing import Any


def nodes_of(graph: Any) -> list[Any]:
    """Every node, at any depth."""
    found, pending = [], [graph]
    while pending:
        for node in pending.pop().nodes():
            found.append(node)
            pending += node.blocks()
    return found


def insert_before(graph: Any, node: Any) -> None:
    """Says where new nodes go from now on."""
    graph.setInsertPoint(node)


def insert_after(graph: Any, node: Any) -> None:
    # There is no way to ask for the next node, so an idle one marks the place.
    marker = graph.insertConstant(0).node()
    marker.moveAfter(node)
    graph.setInsertPoint(marker)


def insert_at_end(graph: Any) -> None:
    graph.setInsertPoint(graph.return_node())


def inline(graph: Any, callee: Any, args: Sequence[Any]) -> Any:
    """Insert the nodes of the graph `callee`, and return its result."""
    (result,) = graph.insertGraph(callee, list(args))
    return result


def replace_node(node: Any, results: Sequence[Any]) -> None:
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new)
    node.destroy()


def constant_list(value: Any) -> Any:
    """The items of a list of constants, which may be nested. None if there are others, or if it may be changed."""
    node = value.node()
    if len(value.uses()) > 1 and str(value.type()).startswith("List"):
        return None
    if node.kind() == "prim::Constant":
        return value.toIValue()
    items = [constant_list(item) for item in node.inputs()] if node.kind() == "prim::ListConstruct" else [None]
    return None if None in items else items
