"""Plug-in nodes: what a Function's `symbolic` writes for an engine that has its kernel.

ONNX Runtime can't load such a graph. To verify the rest, the graph is cut at each call, and the Function itself runs
between the pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import helper

from ..._capture.signature import fill
from ..._objects.trees import tensors_in
from ..trial_runner import onnx_loader
from .graph import Lacking, every_node, onnx_type
from .symbolic import STOCK_DOMAINS, Served

if TYPE_CHECKING:
    from .model import Model


def plugins_of(served: Served) -> list[str]:
    """The names of the plug-in nodes in the body of one call."""
    return [f"{node.domain}::{node.op_type}" for node in served.function.node if node.domain not in STOCK_DOMAINS]


def _read_by(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    inner = list(every_node(nodes))
    returned = {value.name for node in inner for attribute in node.attribute for value in attribute.g.output}
    return returned.union(*(node.input for node in inner))


class InPieces:
    """Runs a model that has plug-in nodes, as a function of tensors. Raises `Lacking`."""

    def __init__(self, model: Model) -> None:
        self.model, calls = model, [served for served in model.served if plugins_of(served)]
        self.calls = {served.node.name: served for served in calls}
        self.functions = [f for f in model.proto.functions if all(f.name != each.function.name for each in calls)]
        # Each piece but the last ends with a call.
        self.pieces: list[list[onnx.NodeProto]] = [[]]
        for node in model.proto.graph.node:
            self.pieces[-1].append(node)
            self.pieces += [[]] if node.name in self.calls else []
        everywhere = every_node([*model.proto.graph.node, *(node for f in self.functions for node in f.node)])
        names = {(served.function.domain, served.function.name) for served in calls}
        if sum((node.domain, node.op_type) in names for node in everywhere) >= len(self.pieces):
            raise Lacking(f"{plugins_of(calls[0])[0]} lies in a loop, a branch or a named node")
        self.sessions: dict[int, Any] = {}

    def _run_piece(self, index: int, nodes: list[onnx.NodeProto], values: dict[str, torch.Tensor]) -> None:
        proto, later = self.model.proto, [*self.pieces[index][len(nodes) :]]
        later += [node for piece in self.pieces[index + 1 :] for node in piece]
        wanted = _read_by(later) | {value.name for value in proto.graph.output}
        outputs = [name for node in nodes for name in node.output if name in wanted]
        inputs = sorted(_read_by(nodes) & values.keys())
        if outputs and index not in self.sessions:
            # The model's own inputs keep their shapes, which the engine checks.
            declared = {value.name: value for value in proto.graph.input}
            typed = [
                declared.get(name) or helper.make_tensor_value_info(name, onnx_type(values[name].dtype), None)
                for name in inputs
            ]
            graph = helper.make_graph(nodes, "piece", typed, list(map(helper.make_empty_tensor_value_info, outputs)))
            piece = helper.make_model(
                graph, ir_version=proto.ir_version, opset_imports=proto.opset_import, functions=self.functions
            )
            self.sessions[index] = onnx_loader(piece.SerializeToString())()
        if outputs:
            values.update(zip(outputs, self.sessions[index](*(values[name] for name in inputs)), strict=True))

    def __call__(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        graph = self.model.proto.graph
        values = self.model.weights | {value.name: tensor for value, tensor in zip(graph.input, tensors, strict=True)}
        for index, (*nodes, call) in enumerate(self.pieces[:-1]):
            self._run_piece(index, nodes, values)
            named = self.calls[call.name].named
            inputs = [values[name].detach().clone(memory_format=torch.contiguous_format) for name in call.input]
            given = [x.item() if number in named.numbers else x for number, x in enumerate(inputs)]
            outputs = tensors_in(named.function.apply(*fill(list(named.arguments.values()), given)))
            values.update(zip(call.output, outputs, strict=True))
        self._run_piece(len(self.pieces) - 1, self.pieces[-1], values)
        return tuple(values[value.name] for value in graph.output)


def with_plugins_in_graph(model: Model) -> Model:
    """An engine looks for its plug-ins in the graph itself, and not in the body of a named node."""
    return model.inlined(served.function for served in model.served if plugins_of(served))
