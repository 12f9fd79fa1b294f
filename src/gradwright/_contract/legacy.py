"""A Function from before PyTorch 1.3 was an object, with `forward(self, ...)`. Calling one now raises."""

import inspect
import types
from typing import Any

from .._findings.finding import Finding, defined_at
from . import codes


def legacy(function: Any) -> Finding | None:
    """`function` is the class. None if its forward is a static or class method."""
    forward = inspect.getattr_static(function, "forward", None)
    if not isinstance(forward, types.FunctionType):
        return None
    name = function.__name__
    return codes.LEGACY(
        f"{name} is a legacy Function: its forward is not static, and PyTorch no longer calls such an object",
        defined_at(forward),
        help=f"Put @staticmethod on forward and backward, and rename self to ctx. Then call {name}.apply(x)."
        + ("\nPass what __init__ takes as more arguments of apply." if "__init__" in vars(function) else ""),
    )
