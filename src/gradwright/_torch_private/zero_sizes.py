"""Symbolic sizes at zero. PyTorch's symbols are positive, so SymPy settles `size > 0` with no guard, and wrongly."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch


def example_sizes(number: Any) -> dict[Any, int]:
    """The symbols in a size or a condition, with their values in the example. One that depends on data gets 0."""
    if not isinstance(number, torch.SymInt | torch.SymBool):
        return {}
    environment: Any = number.node.shape_env
    examples = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return {symbol: int(examples.get(symbol, 0)) for symbol in number.node.expr.free_symbols}


def value_at(number: Any, sizes: Mapping[Any, int]) -> Any:
    """Of a size or a condition. `sizes` must have all its symbols."""
    if not isinstance(number, torch.SymInt | torch.SymBool):
        return number
    value = sympy.sympify(number.node.expr.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}))
    return int(value) if isinstance(number, torch.SymInt) else bool(value)


def is_never_zero(size: int | torch.SymInt) -> bool:
    """Whether the guards so far rule that out."""
    if isinstance(size, int):
        return size > 0
    node: Any = size.node
    return bool(node.shape_env.bound_sympy(node.expr).lower > 0)
