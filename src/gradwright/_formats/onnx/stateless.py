"""Takes the writes out of a graph for another engine, which overwrites neither its inputs nor its weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from ..._objects.state import identical
from ..._torch_private.tracing import assert_true

aten = torch.ops.aten
_SAME_VALUES = (aten.alias.default, aten.clone.default, aten.detach.default, aten.contiguous.default)


def _origin(node: Any) -> Any:
    """The earliest node with the same values."""
    while isinstance(node, Node) and (node.target in _SAME_VALUES or node.target is aten.view.dtype):
        inner: Any = node.args[0]
        if inner.meta["val"].dtype is not node.meta["val"].dtype:
            break
        node = inner
    return node


def _target(copy: Any) -> Any:
    """The placeholder that a copy writes to. A second copy takes the result of the first."""
    node = _origin(copy.args[0])
    return _target(node) if node.target is aten.copy_.default else node


def _ancestors(nodes: Collection[Node]) -> set[Node]:
    """With `nodes` themselves."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = [node for node in pending.pop().all_input_nodes if node not in found]
        found.update(new)
        pending += new
    return found


class Writes:
    """The last `count` copies in the graph. `erase` takes them out."""

    def __init__(self, program: torch.export.ExportedProgram, count: int) -> None:
        self.program, graph = program, program.graph
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self._copies = copies[len(copies) - count :]
        # In the order of the copies: the placeholder that is overwritten, and its new value.
        self.pairs: list[tuple[Node, Any]] = [(_target(node), node.args[1]) for node in self._copies]
        tensors = {**program.constants, **program.state_dict}
        specs = zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        self._stored = {node: tensors[spec.target] for node, spec in specs if spec.target is not None}

    def output_with(self, value: Node) -> int | None:
        """The position of the output that has these values."""
        outputs: Any = self.program.graph.output_node().args[0]
        return next((number for number, node in enumerate(outputs) if _origin(node) is _origin(value)), None)

    def _constants(self, nodes: Collection[Node], stored: Mapping[Node, Any]) -> dict[Node, Any]:
        """The values of those `nodes` that depend on no input."""
        interpreter = torch.fx.Interpreter(self.program.graph_module)
        interpreter.env = values = dict(stored)
        for node in self.program.graph.nodes:
            is_operator = node.op in ("call_function", "get_attr")
            if is_operator and node in nodes and all(arg in values for arg in node.all_input_nodes):
                values[node] = interpreter.run_node(node)
        return values

    def that_matter(self) -> list[Node]:
        """The model's own tensors that would make a later call differ from the first.

        Clamping a weight doesn't: the second call leaves the weight as it finds it, and all that the inputs get
        combined with is as in the first. That holds for any inputs, since they have no part in it.
        """
        graph, new = self.program.graph, {node: value for node, value in self.pairs if node in self._stored}
        checks = [node for node in graph.nodes if node.target is assert_true]
        live = _ancestors([graph.output_node(), *checks])
        written = [node for node in new if node in live]
        if not written:
            return []
        needed = _ancestors([*live, *new.values()])
        with torch.no_grad():
            first = self._constants(needed, self._stored)
            if varying := [node for node in written if new[node] not in first]:
                return varying
            feeding = _ancestors([new[node] for node in written])
            if others := [node for node in new if node in feeding and node not in written]:
                return others
            second = self._constants(needed, self._stored | {node: first[new[node]] for node in written})
        combined = [node for node in first if any(user in live and user not in first for user in node.users)]
        compared = [*combined, *(new[node] for node in written)]
        return [] if all(_is_equal(first[node], second[node]) for node in compared) else written

    def erase(self) -> None:
        for node in self._copies:
            self.program.graph.erase_node(node)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return first.shape == second.shape and identical(first, second)
    if isinstance(first, tuple | list):
        return all(map(_is_equal, first, second))
    return bool(first == second)
