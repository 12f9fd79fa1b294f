"""Where ATen's arithmetic on CUDA differs from that on the CPU, as its sources have it."""

import re
from typing import Any

from ..fusion.elementwise import DIVISIONS, SCALINGS, Step
from ..fusion.groups import Group
from ..fusion.reductions import Reduction
from ..fusion.stages import Cell, Compute
from ..syntax import HALVES

_ADDITIONS = ("add", "sub", "subtract", "rsub")
_TERM = r"(\{\w+\}|\d+|gw::\w+\([^()]*\))"
# A compiler would merge a product and a sum into one instruction that rounds once. It leaves these functions apart.
_SEPARATE = {"*": "mul", "+": "add", "-": "sub"}
# Autocast runs these in float32, and all transcendental functions but the second lot.
_WIDENED = ("pow", "square", "reciprocal", "rsqrt")
_NOT_WIDENED = ("atan", "arctan", "cos", "sin", "tanh", "sigmoid", "special_expit", "silu", "erf")


def keeps_in_float(operator: str, other: Any) -> bool:
    """A tensor is always rounded, even one with no dimensions."""
    return operator in (*_ADDITIONS, *SCALINGS) and not isinstance(other, Cell)


def divides_by_number(compute: Compute) -> bool:
    """ATen then multiplies by the reciprocal."""
    return compute.operator in DIVISIONS and not isinstance(compute.operands["other"][0], Cell)


def spelled(expression: str) -> str:
    """One of `elementwise`'s expressions, as CUDA must have it."""
    expression = expression.replace("1 / gw::sqrt(", "gw::rsqrt(")
    for sign, name in _SEPARATE.items():
        pattern = re.compile(f"{_TERM} {re.escape(sign)} {_TERM}")
        while pattern.search(expression):
            expression = pattern.sub(rf"gw::{name}(\1, \2)", expression)
        assert f" {sign} " not in expression, expression
    return expression


def is_approximate(compute: Compute) -> bool:
    """Whether it calls CUDA's maths library, whose last bits may change with the release."""
    return any(f"gw::{name}(" in spelled(compute.expression) for name in ("pow", "rsqrt"))


def _is_widened(step: Step) -> bool:
    is_listed = step.name in _WIDENED or (bool(step.routines) and step.name not in _NOT_WIDENED)
    return is_listed and any(tensor.dtype in HALVES for tensor in step.tensors)


def holds_under_autocast(group: Group) -> bool:
    """A group is recorded with autocast off."""
    sums = (member for member in group.members if isinstance(member, Reduction) and member.node.name == "sum")
    return not (any(map(_is_widened, group.steps)) or any(each.source.dtype in HALVES for each in sums))
