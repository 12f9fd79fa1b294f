"""Where ATen's arithmetic on CUDA differs from that on the CPU, as its sources have it."""

import re
from collections.abc import Collection

import torch

from ...._ir.graph import Kind, Value
from ..fusion.elementwise import ROUTINES, SCALINGS, Step
from ..fusion.groups import Group
from ..fusion.reductions import Reduction
from ..fusion.stages import Compute
from ..syntax import HALVES

# On halves, these take a number in float. A tensor on the GPU is always rounded, even one with no dimensions.
UNROUNDED = ("add", "sub", "subtract", "rsub", *SCALINGS)
_TERM = r"(\{\w+\}|\d+|gw::\w+\([^()]*\))"
# A compiler would merge a product and a sum into one instruction that rounds once. It leaves these functions apart.
_SEPARATE = {"*": "mul", "+": "add", "-": "sub"}
# Autocast runs these in float32, and all transcendental functions but the second lot.
_WIDENED = ("pow", "square", "reciprocal", "rsqrt")
_NOT_WIDENED = ("atan", "arctan", "cos", "sin", "tanh", "sigmoid", "special_expit", "silu", "erf")


def is_host_number(step: Step | Compute) -> bool:
    """Whether it makes a CPU tensor of a number, as capture does for `x.mul_(0.5)`. ATen takes that like the number."""
    name = step.name if isinstance(step, Step) else step.operator
    return name == "scalar_tensor" and step.device is not None and step.device.type == "cpu"


def _takes_as_number(step: Step, formal: str, numbers: Collection[Value]) -> bool:
    if step.name == "to":
        return step.device is not None or any(value.kind is Kind.DEVICE for value, _ in step.conditions)
    has_tensor = any(tensor not in numbers for tensor in step.tensors)
    needs_no_rounding = formal == "other" or step.operands[formal][0].dtype is step.dtype
    return step.name in UNROUNDED and has_tensor and needs_no_rounding


def named_devices(group: Group) -> list[torch.device]:
    """Those that the kernel must run on. A number's tensor doesn't count, if it is only ever used as a number."""
    numbers = {step.target for step in group.steps if is_host_number(step)}
    uses = [(step, formal) for step in group.steps for formal, (arg, _) in step.operands.items() if arg in numbers]
    if numbers.isdisjoint(group.results) and all(_takes_as_number(*use, numbers) for use in uses):
        return list(dict.fromkeys(step.device for step in group.steps if step.device and not is_host_number(step)))
    return group.devices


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
    return any(f"gw::{name}(" in spelled(compute.expression) for name in ("pow", "rsqrt", *ROUTINES))


def _is_widened(step: Step) -> bool:
    is_listed = step.name in _WIDENED or (bool(step.routines) and step.name not in _NOT_WIDENED)
    return is_listed and any(tensor.dtype in HALVES for tensor in step.tensors)


def holds_under_autocast(group: Group) -> bool:
    """A group is recorded with autocast off."""
    sums = (member for member in group.members if isinstance(member, Reduction) and member.node.name == "sum")
    return not (any(map(_is_widened, group.steps)) or any(each.source.dtype in HALVES for each in sums))
