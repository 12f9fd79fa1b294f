"""The operators that a fused loop can hold, each as a C++ expression that gives ATen's result bit for bit.

Transcendental functions are not here: ATen's vectorised ones are faster than a loop over the C library's.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..._ir.constants import encoded
from ..._ir.effects import written
from ..._ir.graph import Aten, Kind, Node, Prim, Value
from ..._torch_private import schema
from .syntax import ELEMENT_TYPES

_FLOATS = (torch.float32, torch.float64)


def _table(entries: dict[str, str]) -> dict[str, str]:
    return {name: expression for names, expression in entries.items() for name in names.split()}


# `{formal}` is that argument, converted to the type that the operator computes in. `T` is that type.
_ARITHMETIC = _table(
    {
        "add": "{self} + {other}",
        "sub subtract": "{self} - {other}",
        "rsub": "{other} - {self}",
        "mul multiply": "{self} * {other}",
        "div divide true_divide": "{self} / {other}",
        "neg negative": "-{self}",
        "square": "{self} * {self}",
        "reciprocal": "1 / {self}",
        "rsqrt": "1 / gw::sqrt({self})",
        "relu": "gw::maximum({self}, {T}(0))",
        "sign sgn": "gw::sign({self})",
        "abs absolute": "gw::abs({self})",
        **{name: f"gw::{name}({{self}})" for name in ("floor", "ceil", "round", "trunc", "sqrt")},
        "maximum max": "gw::maximum({self}, {other})",
        "minimum min": "gw::minimum({self}, {other})",
        "clamp_min": "gw::maximum({self}, {min})",
        "clamp_max": "gw::minimum({self}, {max})",
        "clamp clip": "gw::minimum(gw::maximum({self}, {min}), {max})",
    }
)
_POWERS = {1: "{self}", 2: "{self} * {self}", 3: "{self} * {self} * {self}", -1: "1 / {self}"}
_POWERS |= {-2: "1 / ({self} * {self})"}
_COMPARISONS = _table(
    {
        "eq": "{self} == {other}",
        "ne not_equal": "{self} != {other}",
        "lt less": "{self} < {other}",
        "le less_equal": "{self} <= {other}",
        "gt greater": "{self} > {other}",
        "ge greater_equal": "{self} >= {other}",
        "isnan": "{self} != {self}",
    }
)
# The bitwise ones, `mul` and `add` mean this on booleans only.
_LOGIC = _table(
    {
        "logical_and bitwise_and mul": "{self} & {other}",
        "logical_or bitwise_or add": "{self} | {other}",
        "logical_xor bitwise_xor": "{self} != {other}",
        "logical_not bitwise_not": "!{self}",
    }
)
# These compute in the type of their result. `{mask}` and `{condition}` stay boolean.
_SELECTIONS = _table(
    {
        "where": "gw::where({condition}, {self}, {other})",
        "masked_fill mask_fill": "gw::where({mask}, {value}, {self})",
        "to type_as clone": "{self}",
        "zeros_like zero": "{T}(0)",
        "ones_like": "{T}(1)",
        "full_like": "{fill_value}",
        "fill": "{value}",
    }
)
# Arguments that the expressions ignore, with the values for which that is right.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "alpha": (1,),
    "rounding_mode": (None,),
    "memory_format": (None, torch.preserve_format),
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
    "non_blocking": (False, True),
    "copy": (False, True),
}


@dataclass
class Step:
    """`target = expression`, for one element."""

    node: Node
    target: Value
    expression: str
    # By the name in `expression`: the argument, and the dtype to convert it to.
    operands: dict[str, tuple[Any, torch.dtype]]
    # What must be true at run time: a dtype or device, or a tensor that only lends its dtype, is as in the example.
    conditions: list[tuple[Value, torch.dtype | None]] = field(default_factory=list)
    # Tensors that must have the full shape of the loop, not just broadcast to it.
    whole: list[Value] = field(default_factory=list)

    @property
    def tensors(self) -> list[Value]:
        return [arg for arg, _ in self.operands.values() if isinstance(arg, Value) and arg.kind is Kind.TENSOR]

    @property
    def in_place(self) -> bool:
        return self.target not in self.node.results


def _stand_in(arg: Any) -> Any:
    """Something that takes part in type promotion as `arg` does."""
    if not isinstance(arg, Value):
        return arg
    if arg.kind is Kind.TENSOR:
        return torch.empty((1,) if arg.shape else (), dtype=arg.dtype)
    return {Kind.FLOAT: 1.0, Kind.INT: 1, Kind.BOOL: True}[arg.kind]


def _promoted(args: list[Any]) -> torch.dtype:
    first, *rest = map(_stand_in, args)
    for other in rest or [first]:
        dimensions = max(getattr(item, "ndim", 0) for item in (first, other))
        first = torch.empty((1,) * dimensions, dtype=torch.result_type(first, other))
    dtype: torch.dtype = first.dtype
    return dtype


def _expression(name: str, args: dict[str, Any], target: Value) -> tuple[str, torch.dtype] | None:
    """The expression, and the type that it computes in. Takes what it has dealt with out of `args`."""
    assert target.dtype is not None
    if name in _SELECTIONS:
        return (_SELECTIONS[name], target.dtype) if target.dtype in (*_FLOATS, torch.bool) else None
    if name in ("clamp", "clip") and None in (args["min"], args["max"]):
        name = "clamp_max" if args["min"] is None else "clamp_min"
        del args["min" if name == "clamp_max" else "max"]
    if not all(isinstance(arg, Value | int | float) for arg in args.values()):
        return None
    common = _promoted(list(args.values()))
    if name in _LOGIC and (common is torch.bool or name.startswith("logical")):
        return _LOGIC[name], torch.bool
    if name == "pow" and common in _FLOATS and args["exponent"] in _POWERS:
        return _POWERS[args.pop("exponent")], common
    expression = _COMPARISONS.get(name) or _ARITHMETIC.get(name)
    return (expression, common) if expression and common in _FLOATS else None


def as_step(node: Node) -> Step | None:
    """None if `node` can't be part of a fused loop."""
    if isinstance(node, Prim) and node.name == "mask_fill_":
        name, args = "mask_fill", dict(zip(("self", "mask", "value"), node.args, strict=True))
    elif isinstance(node, Aten) and not any(formal.is_out for formal in schema(node.op).formals):
        name, args = node.name.removesuffix("_"), node.named
    else:
        return None
    targets = node.results or written(node)
    if (
        not any(name in table for table in (_ARITHMETIC, _COMPARISONS, _LOGIC, _SELECTIONS, ["pow"]))
        or len(targets) != 1
    ):
        return None
    (target,) = targets
    tensors = [arg for arg in (*args.values(), target) if isinstance(arg, Value) and arg.kind is Kind.TENSOR]
    if not target.shape or any(tensor.dtype not in ELEMENT_TYPES for tensor in tensors):
        return None

    conditions: list[tuple[Value, torch.dtype | None]] = []
    for formal in [formal for formal in args if formal in ("dtype", "device", *_NEUTRAL)]:
        value = args.pop(formal)
        if formal in ("dtype", "device") and isinstance(value, Value):
            conditions.append((value, target.dtype))
        elif value not in (_NEUTRAL.get(formal) or ((None, torch.device("cpu")) if formal == "device" else (value,))):
            return None
    if name == "type_as":
        conditions.append((args.pop("other"), target.dtype))
    found = _expression(name, args, target)
    if found is None:
        return None
    expression, dtype = found
    # A reduction can share its name with an elementwise operator, and a fill reads only the shape of `self`.
    wanted = {formal for formal in args if f"{{{formal}}}" in expression} | {"self"}
    if wanted != set(args) or expression.count("{other}") > ("other" in args) * 2:
        return None
    operands = {
        formal: (encoded(arg), torch.bool if formal in ("mask", "condition") else dtype) for formal, arg in args.items()
    }
    step = Step(node, target, expression.replace("{T}", ELEMENT_TYPES[dtype]), operands, conditions)
    step.whole = [target] * step.in_place + ([args["mask"]] if name == "mask_fill" else [])
    return step if all(tensor.shape == target.shape for tensor in step.whole) else None
