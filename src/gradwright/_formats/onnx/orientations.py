"""Gives a square weight a second copy, where products use it both as it is and transposed.

OpenVINO prepares such a weight once for both, and so computes one of them with the wrong matrix, in silence.
"""

from collections.abc import Sequence

import onnx
import torch

from .graph import every_node, unique


def keep_apart(body: Sequence[onnx.NodeProto], weights: dict[str, torch.Tensor], taken: set[str]) -> None:
    """Changes `body`, and adds to `weights`."""
    # For a value that is such a weight: its name, and whether it is transposed.
    views = {name: (name, False) for name, each in weights.items() if each.dim() == 2 and len(each) == each.size(1)}
    products: dict[tuple[str, bool], list[onnx.NodeProto]] = {}
    for node in every_node(body):
        if node.op_type in ("Transpose", "Identity") and node.input[0] in views:
            name, is_turned = views[node.input[0]]
            turns = node.op_type == "Transpose" and all(list(order.ints) == [1, 0] for order in node.attribute)
            views[node.output[0]] = name, is_turned != turns
        elif node.op_type == "MatMul" and node.input[1] in views:
            products.setdefault(views[node.input[1]], []).append(node)
    for (name, is_turned), nodes in products.items():
        if not is_turned and (name, True) in products:
            weights[copy := unique(f"{name}.copy", taken)] = weights[name].detach().clone()
            for node in nodes:
                node.input[1] = copy
