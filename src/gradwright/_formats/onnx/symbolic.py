"""A body from a Function's own `symbolic`, which was written for the TorchScript exporter's graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import onnx
import torch
from onnx import helper

from ..._capture.signature import fill
from ..._findings.errors import summary
from ..._objects.compare import difference
from ..._objects.trees import leaves, tensors_in
from ..._torch_private.onnx import real_tensors
from ..._torch_private.tracing import example_of
from ..trial_runner import onnx_loader
from .graph import IR_VERSION, OPSET, Graph, Lacking, Tensor, onnx_type
from .marks import Named
from .named import imports
from .operators import constant

STOCK_DOMAINS = ("", "com.microsoft")
_SCALAR_TYPES = {torch.float32: "Float", torch.float64: "Double", torch.float16: "Half", torch.bool: "Bool"}
_SCALAR_TYPES |= {
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
}


# Ties, kinks and extremes, which a model's example seldom has.
_AWKWARD = (0, 0.5, -0.5, 1, -1, 1.5, -1.5, 2, 2.5, -2.5, 3, 6, 127.5, -128.5, 1000, -1000)
_LARGE = (1e5, -1e5, 1e12, -1e12)


@dataclass
class Served:
    """A call whose body came from `symbolic`."""

    named: Named
    function: onnx.FunctionProto
    node: onnx.NodeProto
    fakes: Sequence[torch.Tensor]


class _Float(float):
    """An attribute of the named node. Given to an operator as it is, it stays a reference to that."""

    name: str


class _Value:
    """The part of `torch.Value` that such methods commonly use."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def type(self) -> Any:
        fake = self.tensor.fake
        sizes = None if fake is None else [size if isinstance(size, int) else None for size in fake.shape]
        kind = SimpleNamespace(
            dim=lambda: None if sizes is None else len(sizes),
            sizes=lambda: None if sizes is None or None in sizes else sizes,
            varyingSizes=lambda: sizes,
            dtype=lambda: None if fake is None else fake.dtype,
            scalarType=lambda: None if fake is None else _SCALAR_TYPES.get(fake.dtype),
        )
        kind.with_sizes = kind.with_dtype = lambda _: kind
        return kind

    def setType(self, kind: Any) -> "_Value":
        return self

    def setTypeAs(self, other: Any) -> "_Value":
        return self


class _Builder:
    """The `g` that `symbolic` gets."""

    opset = OPSET

    def __init__(self, g: Graph, allows_plugins: bool) -> None:
        self._g, self._allows_plugins = g, allows_plugins

    def _input(self, arg: Any) -> Tensor | None:
        if arg is None or isinstance(arg, _Value):
            return None if arg is None else arg.tensor
        return constant(self._g, torch.as_tensor(arg))

    def _attribute(self, key: str, value: Any) -> onnx.AttributeProto:
        name, _, kind = key.rpartition("_")
        if kind == "f" and isinstance(value, _Float):
            return onnx.AttributeProto(name=name, ref_attr_name=value.name, type=onnx.AttributeProto.FLOAT)
        if kind == "t":
            return helper.make_attribute(name, onnx.numpy_helper.from_array(value.detach().cpu().numpy()))
        convert = {"f": float, "i": int, "s": str}[kind]
        return helper.make_attribute(
            name, list(map(convert, value)) if isinstance(value, list | tuple) else convert(value)
        )

    def op(self, name: str, *args: Any, outputs: int = 1, **attributes: Any) -> Any:
        domain, _, operator = name.rpartition("::")
        domain = "" if domain in ("onnx", "ai.onnx") else domain
        if domain not in STOCK_DOMAINS and not self._allows_plugins:
            raise Lacking(f"stock ONNX Runtime has no {name}")
        results = self._g.node(operator, list(map(self._input, args)), [torch.bool] * outputs, domain=domain)
        given = [self._attribute(key, value) for key, value in attributes.items() if value is not None]
        self._g.scope.nodes[-1].attribute.extend(given)
        return _Value(results[0]) if outputs == 1 else tuple(map(_Value, results))


def body(named: Named, g: Graph, params: Sequence[Tensor], fakes: Sequence[torch.Tensor]) -> list[Tensor]:
    """The results, for `params` as the inputs of `named`. Whether they are right is for verification to say."""
    args = fill(list(named.arguments.values()), [_Value(param) for param in params])
    for position, (name, arg) in enumerate(zip(named.arguments, args, strict=True)):
        if type(arg) is float:
            args[position] = _Float(arg)
            args[position].name = name
    try:
        with real_tensors():
            results = [x for x in leaves(named.function.symbolic(_Builder(g, named.is_kernel), *args)) if x is not None]
        return [Tensor(g, value.tensor.name, fake.dtype) for value, fake in zip(results, fakes, strict=True)]
    except Lacking:
        raise
    except Exception as error:
        raise Lacking(f"it raises {summary(error)}") from error


def _alone(served: Served) -> bytes:
    """A model of that one node."""
    function, node = served.function, onnx.NodeProto()
    node.CopyFrom(served.node)
    node.input[:], node.output[:] = function.input, function.output
    pairs = zip(function.input, served.fakes, strict=True)
    inputs = [helper.make_tensor_value_info(name, onnx_type(fake.dtype), None) for name, fake in pairs]
    graph = helper.make_graph([node], "node", inputs, [v for v in function.value_info if v.name in function.output])
    opsets = imports([node, *function.node])
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, functions=[function])
    return bytes(model.SerializeToString())


def check(calls: Sequence[Served]) -> None:
    """Compares each node with its Function, on values that the trials of the whole model may never give it."""
    generator = torch.Generator().manual_seed(0)
    # A compiled kernel may trust its arguments, so it gets only what the model gives it.
    for data, served in {_alone(served): served for served in calls if not served.named.is_kernel}.items():
        numbers = [sign * n for n in served.named.attributes.values() if type(n) in (int, float) for sign in (1, -1)]
        shapes = [[2 if example_of(n) is None else example_of(n) for n in fake.shape] for fake in served.fakes]
        run = onnx_loader(data)()
        for extremes in [(), _LARGE, (math.inf, -math.inf, math.nan)] * 8:
            pool = torch.tensor([*_AWKWARD, *numbers, *extremes], dtype=torch.float64)
            picks = [torch.randint(len(pool), shape, generator=generator) for shape in shapes]
            pairs = zip(picks, served.fakes, strict=True)
            inputs = [(pool[pick] if x.is_floating_point() else pick % 2).to(x.dtype) for pick, x in pairs]
            args = fill(list(served.named.arguments.values()), [tensor.clone() for tensor in inputs])
            try:
                expected = tensors_in(served.named.function.apply(*args))
            except Exception:
                continue
            if problem := difference({"outputs": run(*inputs)[: len(expected)]}, {"outputs": expected}):
                raise Lacking(f"it differs from forward in {problem}")
