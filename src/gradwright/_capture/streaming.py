"""Tells the state of a stream, such as a membrane potential, from what a model learns, such as running statistics."""

from typing import Any

import torch

from .._ir.graph import Aten, Node, Value, walk
from .._ir.passes.aliases import Aliases, overwritten_by
from .._objects.members import Path, tensors_of
from .model import CapturedModel


def _overwritten(node: Node) -> list[Value]:
    if isinstance(node, Aten) and False in (node.named.get("training"), node.named.get("use_input_stats")):
        return []
    return overwritten_by(node)


def stream_state(model: Any, captured: CapturedModel) -> list[Path]:
    """The attributes, other than parameters, that `forward` assigns or overwrites even in evaluation mode."""
    found: list[Path] = []
    for trace in captured.traces:
        if trace.example.method != "forward" or any(trace.training.values()):
            continue
        aliases, targets = Aliases(trace.block), [value for node in walk(trace.block) for value in _overwritten(node)]
        params = trace.block.params[len(trace.input_examples) :]
        found += trace.writes
        found += [
            m for m, p in zip(trace.members, params, strict=True) if type(m) is tuple and aliases.overlap(p, targets)
        ]
    tensors = tensors_of(model)
    return [path for path in dict.fromkeys(found) if not isinstance(tensors.get(path), torch.nn.Parameter)]
