"""Asks autograd's flags while an exported program runs, which `torch.export` itself fixes when it traces.

The trace gets a stand-in operator. `spell_out` replaces it by the stock operators that TorchScript has for these
questions, which a program can be saved and loaded with.
"""

from typing import Any

import torch

aten = torch.ops.aten

_LIBRARY = torch.library.Library("gradwright_trace", "FRAGMENT")
_LIBRARY.define("flag(Tensor? tensor, bool example) -> Tensor")
torch.library.register_fake(
    "gradwright_trace::flag", lambda tensor, example: torch.empty((), dtype=torch.bool), lib=_LIBRARY
)
_LIBRARY.impl("flag", lambda tensor, example: torch.tensor(example), "CompositeExplicitAutograd")
_FLAG = torch.ops.gradwright_trace.flag.default


def requires_grad(tensor: torch.Tensor, example: bool) -> torch.Tensor:
    """Whether `tensor` does, as a boolean tensor."""
    return _FLAG(tensor, example)  # type: ignore[no-any-return]


def grad_enabled() -> torch.Tensor:
    """Whether gradients are on, as a boolean tensor."""
    return _FLAG(None, True)  # type: ignore[no-any-return]


def spell_out(graph: Any) -> None:
    """`run_decompositions` would fix the answers that it gets, with gradients off. There they become the example's.

    A graph that is being traced is told by a negated view, whose flag only a real tensor has, outside inference mode.
    """
    for node in graph.find_nodes(op="call_function", target=_FLAG):

        def add(target: Any, *args: Any, node: Any = node, is_tensor: bool = True, **kwargs: Any) -> Any:
            with graph.inserting_before(node):
                made = graph.call_function(target, args, kwargs)
            made.meta = {**node.meta, "val": node.meta["val"] if is_tensor else True}
            return made

        def as_tensor(target: Any, *args: Any) -> Any:
            return add(aten.scalar_tensor.default, add(target, *args, is_tensor=False), dtype=torch.bool)

        tensor, example = node.args
        if tensor is None:
            answer = as_tensor(aten.is_grad_enabled.default)
        else:
            answer = as_tensor(torch.ops.prim.requires_grad.default, tensor)
        zero = add(aten.scalar_tensor.default, 0.0, dtype=torch.float32)
        is_negated = as_tensor(aten.is_neg.default, add(aten._neg_view.default, zero))
        is_real = add(aten.logical_or.default, is_negated, as_tensor(aten.is_inference.default, zero))
        fixed = add(aten.scalar_tensor.default, example, dtype=torch.bool)
        node.replace_all_uses_with(add(aten.where.self, is_real, answer, fixed))
        graph.erase_node(node)
