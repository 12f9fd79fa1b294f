"""Rewrites the operators on numbers in a TorchScript graph, so that they give Python's result or raise."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._ir.primitives import COMPARISONS, PARTIAL_MATH, WHOLE_FLOATS
from ..._torch_private import graphs
from . import python_numbers as python
from .source import Inexpressible

_NUMBERS = {"int", "float", "number"}
_WRAPPING = ("add", "sub", "mul", "neg", "abs")
_PARTIAL = PARTIAL_MATH | {"fmod", "mathremainder", "ldexp", "gamma", "lgamma", "acosh", "atanh"}
# By the types of the operands: all ints, some float, or known only at run time. None keeps TorchScript's operator.
_REPLACEMENTS: dict[str, tuple[Any, Any, Any]] = {
    "floordiv": (python.int_floordiv, python.float_floordiv, python.any_floordiv),
    "remainder": (python.int_mod, python.float_mod, python.any_mod),
    "min": (None, python.float_min, python.any_min),
    "max": (None, python.float_max, python.any_max),
    "neg": (None, None, python.any_neg),
    "abs": (None, None, python.any_abs),
    "floor": (python.any_floor, None, python.any_floor),
    "ceil": (python.any_ceil, None, python.any_ceil),
    "__lshift__": (python.int_lshift, None, None),
    "__rshift__": (python.int_rshift, None, None),
    "factorial": (python.int_factorial, None, None),
}


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.jit.script(function).inlined_graph


def _name(node: Any) -> str:
    return str(node.kind().partition("::")[2])


def _types(node: Any) -> list[str]:
    return [str(value.type()) for value in node.inputs()]


def _stands_for_int(value: Any, seen: set[int]) -> bool:
    """Whether `value` is a float that comes from `**` on ints or from `round`, where Python has an int."""
    node = value.node()
    if value.unique() in seen or str(value.type()) != "float":
        return False
    seen.add(value.unique())
    if _name(node) in _WRAPPING:
        return any(_stands_for_int(operand, seen) for operand in node.inputs())
    return _name(node) == "round" or (_name(node) == "pow" and "float" not in _types(node))


def _is_small_constant(value: Any) -> bool:
    return bool(value.node().kind() == "prim::Constant" and abs(value.toIValue()) < WHOLE_FLOATS)


class _Rewriter:
    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node = graph, node
        self.name, self.operands, self.types = _name(node), list(node.inputs()), _types(node)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return graphs.inline(self.graph, _compiled(function), args)

    def replace(self, *results: Any) -> None:
        graphs.replace_node(self.node, results)

    def rewrite(self) -> None:
        graphs.insert_before(self.graph, self.node)
        if self.name in ("tensor", "as_tensor") and "List[float]" in self.types[0]:
            self.tensor()
        elif self.name == "sum" and self.types == ["List[int]"]:
            self.replace(self.call(python.int_sum, *self.operands))
        elif self.types and _NUMBERS.issuperset(self.types):
            self.check_operands()
            if self.name == "divmod":
                self.replace(self.exactly("floordiv"), self.exactly("remainder"))
            elif self.name in _REPLACEMENTS and (result := self.exactly(self.name)) is not None:
                self.check_result(result)
                self.replace(result)
            elif self.name in _WRAPPING or self.name in _PARTIAL:
                graphs.insert_after(self.graph, self.node)
                self.check_result(self.node.output())

    def exactly(self, name: str) -> Any:
        for_ints, for_floats, for_any = _REPLACEMENTS[name]
        is_open = "number" in self.types and ("float" not in self.types or name in ("min", "max"))
        function = for_any if is_open else for_floats if "float" in self.types else for_ints
        return function and self.call(function, *self.operands)

    def check_operands(self) -> None:
        name, operands, types = self.name, self.operands, self.types
        if name in ("floordiv", "remainder", "divmod", "Int"):
            for operand in operands:
                if _stands_for_int(operand, set()):
                    self.call(python.check_digits, operand)
        if name in ("Int", "floor", "ceil", "round") and types in (["float"], ["number"]):
            self.call(python.check_whole, *operands)
        if name == "div" and not (_is_small_constant(operands[1]) and operands[1].toIValue() != 0):
            self.call(python.check_divisor, operands[1])
        if name == "div" and "float" not in types:
            self.call(python.check_quotient, *operands)
        may_be_mixed = "number" in types or len(set(types)) == 2
        if name in COMPARISONS and may_be_mixed and not any(map(_is_small_constant, operands)):
            self.call(python.check_comparison, *operands)

    def check_result(self, result: Any) -> None:
        if self.name in _WRAPPING and "float" not in self.types:
            floats = [self.graph.insert("aten::Float", [operand]) for operand in self.operands]
            self.call(python.check_unwrapped, result, self.graph.insert(self.node.kind(), floats))
        elif self.name in _PARTIAL:
            self.call(python.check_defined, result, self.operands[0], self.operands[-1])

    def tensor(self) -> None:
        data, dtype, *rest = self.operands
        if str(dtype.type()) == "NoneType":
            return
        if (constant := graphs.constant_list(data)) is not None:
            wide = self.graph.insertConstant(torch.tensor(constant, dtype=torch.float64, device="cpu"))
        elif self.types[0] in ("List[float]", "List[List[float]]"):
            wide = self.call(python.wide_tensor if self.types[0] == "List[float]" else python.wide_matrix, data)
        else:
            raise Inexpressible("TorchScript would round the floats in this tensor")
        flags = rest[1:] or [self.graph.insertConstant(False)]
        self.replace(self.call(python.tensor_as, wide, dtype, rest[0], *flags))


def make_exact(graph: Any) -> None:
    for node in graphs.nodes_of(graph):
        if node.kind().startswith("aten::") or node.kind() in ("prim::min", "prim::max", "prim::abs"):
            _Rewriter(graph, node).rewrite()
    graphs.insert_at_end(graph)
