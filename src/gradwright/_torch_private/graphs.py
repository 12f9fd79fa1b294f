"""The private APIs of TorchScript: its graphs, and what it notes on Python functions."""

import types
from collections.abc import Sequence
from typing import Any

import torch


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


def load_with_graphs(data: bytes) -> tuple[torch.jit.ScriptModule, dict[str, Any]]:
    """A saved script module, and by their full names, the graphs of its methods and of the functions that they call."""
    # The stubs of both are out of date.
    unit: Any = torch._C.CompilationUnit()
    read: Any = torch._C.import_ir_module_from_buffer
    loaded = read(unit, data, None, {}, False)
    graphs = {function.qualified_name.removeprefix("__torch__."): function.graph for function in unit.get_functions()}
    return torch.jit._recursive.wrap_cpp_module(loaded), graphs


def fence_operators(graph: Any) -> None:
    """Put a node with a side effect after each tensor operator, so that the optimiser can't group operators."""
    pending = [graph]
    while pending:
        for node in list(pending.pop().nodes()):
            pending += node.blocks()
            if node.kind().startswith("aten::") and any("Tensor" in str(value.type()) for value in node.outputs()):
                graph.create("aten::is_grad_enabled").insertAfter(node).output().setType(torch.BoolType.get())


def follow_operator(graph: Any, first: str, second: str) -> None:
    """In a TorchScript graph, pass each result of the operator `first` through `second`, unless it goes there."""
    for node in graph.findAllNodes(first):
        if any(use.user.kind() != second for use in node.output().uses()):
            follower = graph.create(second, [node.output()])
            follower.insertAfter(node)
            follower.output().setType(node.output().type())
            node.output().replaceAllUsesAfterNodeWith(follower, follower.output())


def is_exported(method: Any) -> bool:
    """Whether `method` is marked `@torch.jit.export`."""
    internal = torch._jit_internal
    return isinstance(method, types.FunctionType) and (
        internal.get_torchscript_modifier(method) is internal.FunctionModifiers.EXPORT
    )


def python_original(function: Any) -> Any:
    """The Python function that `torch.jit.script` compiled, or None."""
    return getattr(function, "_torchdynamo_inline", None)
