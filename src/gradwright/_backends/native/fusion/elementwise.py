"""The elementwise operators that a kernel can hold, each as a C++ expression.

Arithmetic gives ATen's result bit for bit, except where ATen's `sqrt` isn't correctly rounded. A transcendental
function is a routine, which each device has its own way to call.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from ...._ir.constants import encoded
from ...._ir.effects import written
from ...._ir.graph import Aten, Kind, Node, Prim, Value
from ...._torch_private.operators import schema
from ..syntax import ELEMENT_TYPES, HALVES

FLOATS = (torch.float32, torch.float64, *HALVES)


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
        "maximum max": "gw::maximum({other}, {self})",
        "minimum min": "gw::minimum({other}, {self})",
        "clamp_min": "gw::maximum({self}, {min})",
        "clamp_max": "gw::minimum({self}, {max})",
        "clamp clip": "gw::minimum(gw::maximum({self}, {min}), {max})",
        "hardtanh": "gw::minimum(gw::maximum({self}, {min_val}), {max_val})",
        "leaky_relu": "gw::where({self} > 0, {self}, {self} * {negative_slope})",
        "heaviside": "gw::where({self} == 0, {values}, gw::from_mask<{T}>({self} > 0))",
        "frac": "{self} - gw::trunc({self})",
    }
)
_POWERS: dict[float, str] = {1: "{self}", 2: "{self} * {self}", 3: "{self} * {self} * {self}", -1: "1 / {self}"}
_POWERS |= {-2: "1 / ({self} * {self})", 0.5: "gw::sqrt({self})", -0.5: "1 / gw::sqrt({self})"}
# For the others, ATen rounds halves on the way, or takes another formula.
_POWERS_OF_HALVES = (1, 2)
# The argument of the first routine, the routines, and what to make of the `{result}` of the last.
_TRANSCENDENTAL: dict[str, tuple[str, tuple[str, ...], str]] = {
    name: ("{self}", (name,), "{result}")
    for name in "acos asin atan cos erf erfc exp exp2 expm1 log log10 log1p log2 sin tan tanh".split()  # noqa: SIM905
}
_TRANSCENDENTAL |= {f"arc{name}": _TRANSCENDENTAL[f"a{name}"] for name in ("cos", "sin", "tan")}
_TRANSCENDENTAL |= {
    "sigmoid": ("-{self}", ("exp",), "1 / (1 + {result})"),
    "silu": ("-{self}", ("exp",), "{self} / (1 + {result})"),
    "softplus": (
        "{self} * {beta}",
        ("exp", "log1p"),
        "gw::where({self} * {beta} > {threshold}, {self}, {result} / {beta})",
    ),
}
_TRANSCENDENTAL["special_expit"] = _TRANSCENDENTAL["sigmoid"]
ROUTINES = frozenset(name for _, routines, _ in _TRANSCENDENTAL.values() for name in routines)
# On halves, these give a number that needs no rounding.
_EXACT = frozenset(
    """neg negative relu sign sgn abs absolute floor ceil round trunc maximum max minimum min clamp_min clamp_max clamp
    clip hardtanh heaviside""".split()  # noqa: SIM905
)
DIVISIONS = ("div", "divide", "true_divide")
SCALINGS = ("mul", "multiply", *DIVISIONS)
# On halves, ATen takes these in float. Each device's writer says when it takes `other` so. It rounds all else.
_UNROUNDED_PARAMETERS = ("negative_slope", "beta", "threshold")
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
        "copy": "{src}",
        "scalar_tensor": "{s}",
    }
)
# From a float to an integer, by way of the same type as in ATen. That decides what a number out of range becomes.
_WHOLE = {torch.int8: "int8_t(int32_t({self}))", torch.int32: "int32_t({self})", torch.int64: "int64_t({self})"}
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
    """An elementwise node as C++: `target = expression`, for one element."""

    node: Node
    target: Value
    expression: str
    # That of the expression, which an in-place operator may have to convert. A half must be rounded unless `exact`.
    dtype: torch.dtype
    exact: bool
    # By the name in `expression`: the argument, and the dtype to convert it to.
    operands: dict[str, tuple[Any, torch.dtype]]
    # What must be true at run time: a dtype or device, or a tensor that only lends its dtype, is as in the example.
    conditions: list[tuple[Value, torch.dtype | None]] = field(default_factory=list)
    # A device that it names. The kernel must run there.
    device: torch.device | None = None
    # Tensors that must have the full shape of the loop, not just broadcast to it.
    whole: list[Value] = field(default_factory=list)
    # Applied one after another to `argument`. That gives the `{result}` in `expression`.
    routines: tuple[str, ...] = ()
    argument: str = ""

    @property
    def name(self) -> str:
        assert isinstance(self.node, Aten | Prim)
        return self.node.name.removesuffix("_")

    @property
    def passes_through(self) -> bool:
        """Whether eager may return the very tensor that it was given."""
        return self.name in ("to", "type_as") and self.tensors[0].dtype is self.target.dtype

    @property
    def layout_from(self) -> list[Value]:
        """The tensors that eager takes the result's layout from, the first one first."""
        if self.in_place:
            return [self.target]
        return {"masked_fill": [], "rsub": self.tensors[::-1]}.get(self.name, self.tensors)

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
    if name == "to" and target.dtype in _WHOLE and args["self"].dtype in (torch.float32, torch.float64):
        return _WHOLE[target.dtype], args["self"].dtype
    if name in _SELECTIONS:
        return (_SELECTIONS[name], target.dtype) if target.dtype in (*FLOATS, torch.bool) else None
    if name in ("clamp", "clip") and None in (args["min"], args["max"]):
        name = "clamp_max" if args["min"] is None else "clamp_min"
        del args["min" if name == "clamp_max" else "max"]
    if not all(isinstance(arg, Value | int | float) for arg in args.values()):
        return None
    common = _promoted(list(args.values()))
    if name in _LOGIC and (common is torch.bool or name.startswith("logical")):
        return _LOGIC[name], torch.bool
    if name == "pow" and common in FLOATS and args["exponent"] in (_POWERS_OF_HALVES if common in HALVES else _POWERS):
        return _POWERS[args.pop("exponent")], common
    if (
        name == "pow"
        and common in (torch.float32, torch.float64)
        and not target.shape
        and isinstance(args["exponent"], Value)
    ):
        # For a single number, ATen calls the C library too.
        return ("gw::pow({self}, {exponent})", common) if args["exponent"].kind is Kind.TENSOR else None
    if name in _TRANSCENDENTAL:
        # On halves, ATen's erf is an approximation of its own.
        is_known = common in FLOATS and not (name == "erf" and common in HALVES)
        return (_TRANSCENDENTAL[name][2], common) if is_known else None
    expression = _COMPARISONS.get(name) or _ARITHMETIC.get(name)
    return (expression, common) if expression and common in FLOATS else None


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
        not any(name in table for table in (_ARITHMETIC, _COMPARISONS, _LOGIC, _SELECTIONS, _TRANSCENDENTAL, ["pow"]))
        or len(targets) != 1
    ):
        return None
    (target,) = targets
    tensors = [arg for arg in (*args.values(), target) if isinstance(arg, Value) and arg.kind is Kind.TENSOR]
    if target.kind is not Kind.TENSOR or any(tensor.dtype not in ELEMENT_TYPES for tensor in tensors):
        return None

    conditions: list[tuple[Value, torch.dtype | None]] = []
    # With no tensor to take after, a new one is on the CPU.
    device = torch.device("cpu") if name == "scalar_tensor" and args["device"] is None else None
    for formal in [formal for formal in args if formal in ("dtype", "device", *_NEUTRAL)]:
        value = args.pop(formal)
        if formal in ("dtype", "device") and isinstance(value, Value):
            conditions.append((value, target.dtype))
        elif formal == "device" and isinstance(value, torch.device) and value.type in ("cpu", "cuda"):
            device = value
        elif value not in (_NEUTRAL.get(formal) or ((None,) if formal == "device" else (value,))):
            return None
    if name == "type_as":
        conditions.append((args.pop("other"), target.dtype))
    found = _expression(name, args, target)
    if found is None:
        return None
    expression, dtype = found
    argument, routines, _ = _TRANSCENDENTAL.get(name, ("", (), ""))
    # A reduction can share its name with an elementwise operator, and a fill reads only the shape of `self`.
    if set(re.findall(r"\{(\w+)\}", argument + expression)) - {"T", "result", "self"} != set(args) - {"self"}:
        return None
    if dtype in HALVES and any(not t.dtype.is_floating_point and t.dtype is not torch.bool for t in tensors if t.dtype):
        return None
    operands = {formal: (encoded(arg), _taken_as(formal, dtype)) for formal, arg in args.items()}
    step = Step(
        node,
        target,
        expression.replace("{T}", ELEMENT_TYPES[dtype]),
        torch.bool if name in _COMPARISONS else target.dtype if name == "to" and target.dtype else dtype,
        name in _EXACT or name in _SELECTIONS,
        operands,
        conditions,
        device,
        routines=routines,
        argument=argument,
    )
    step.whole = ([target] if step.in_place else []) + ([args["mask"]] if name == "mask_fill" else [])
    return step if all(tensor.shape == target.shape for tensor in step.whole) else None


def _taken_as(formal: str, dtype: torch.dtype) -> torch.dtype:
    if formal in ("mask", "condition"):
        return torch.bool
    return torch.float32 if dtype in HALVES and formal in _UNROUNDED_PARAMETERS else dtype
