"""Operators that have no rule of ours, translated as torch.onnx's exporter does it, by onnxscript's table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._objects.trees import leaves, tree_map
from ..._torch_private import onnx as private
from ..._torch_private.operators import Overload, schema
from ..._torch_private.zero_sizes import is_never_zero
from .graph import OPSET, Graph, Tensor, onnx_type

# The table promises nothing for NaN and infinities. With these, it gives eager's results on them.
_FOR_ANY_VALUE = frozenset(("histc", "allclose", "equal"))


def _guarded(g: Graph, name: str, args: Sequence[Any]) -> list[Any]:
    """`args`, once they are known to be what the table is right for. An empty tensor can end ONNX Runtime's process."""
    tensors = [x for x in leaves(list(args)) if isinstance(x, Tensor)]
    for x in tensors:
        if not is_never_zero(x.fake.numel()):
            g.assume(x.numel() > 0, f"the tensors that {name} gets are not empty")
        if x.dtype.is_floating_point and name not in _FOR_ANY_VALUE:
            g.assume(x.isfinite().all(), f"the tensors that {name} gets are finite")
    return [replace(g.checked(x), fake=x.fake) if isinstance(x, Tensor) else x for x in args]


def translate(g: Graph, op: Overload, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
    """The results, or NotImplemented."""
    import onnx_ir as ir

    with private.real_tensors():
        function = private.stock_translation(op, OPSET)
    if function is None:
        return NotImplemented

    def convert(arg: Any) -> Any:
        shape = arg.shape if isinstance(arg, Tensor) else []
        if isinstance(arg, torch.SymInt | torch.SymFloat | torch.SymBool):
            arg = g.evaluate(g, arg)
        if isinstance(arg, Tensor):
            sizes = ir.Shape([size if isinstance(size, int) else str(size) for size in shape])
            return private.stock_value(arg.name, ir.TensorType(ir.DataType(onnx_type(arg.dtype))), sizes, OPSET)
        if isinstance(arg, torch.dtype):
            return ir.DataType(onnx_type(arg))
        return str(arg) if isinstance(arg, torch.device | torch.layout | torch.memory_format) else arg

    kwargs = {key: -1 if key == "dtype" and value is None else value for key, value in kwargs.items()}
    args, kwargs = tree_map(convert, (_guarded(g, schema(op).name, args), kwargs))
    with private.real_tensors():
        result, nodes, functions = private.record_stock(function, args, kwargs, OPSET)
    if functions or len(leaves(result)) != len(leaves(out)):
        return NotImplemented
    for node in nodes:
        for output in node.outputs:
            output.name = g.fresh(torch.bool).name
    for node in nodes:
        g.scope.nodes.append(ir.serde.serialize_node(node))
        g.scope.nodes[-1].ClearField("name")
    return [Tensor(g, value.name, fake.dtype) for value, fake in zip(leaves(result), leaves(out), strict=True)]
