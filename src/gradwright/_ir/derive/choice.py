"""Picks the rule for a node. An elementwise one must first agree with the installed autograd, at every kind of kink."""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch

from ..._torch_private.operators import Overload, schema
from ..graph import Kind, Value
from ..interpret import call_aten
from ..typed.builder import Typed, Untyped, is_tensor
from ..typed.nodes import Known, Rule
from ..typed.operators import REDUCTIONS, is_view
from ..typed.tracing import traced
from .rules import RULES

_FLOATS = (-math.inf, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, math.inf, math.nan)
_GRADIENTS = (1.5, math.inf)
# ATen's loop over the last few elements can treat NaN otherwise than its vectorised one does.
_WHOLE_VECTORS = 64


def _grid(axes: list[list[float]]) -> list[torch.Tensor]:
    """Every combination of the values, as one column for each axis."""
    columns = torch.meshgrid([torch.tensor(axis, dtype=torch.float64) for axis in axes], indexing="ij")
    count = columns[0].numel()
    return [column.flatten()[torch.arange(count + -count % _WHOLE_VECTORS) % count] for column in columns]


@functools.cache
def _tried(op: Overload, outline: tuple[tuple[Any, Any], ...]) -> Rule | None:
    """Each item of `outline` is a tensor's dtype and whether it needs a gradient, or a constant's type and value."""
    names = [formal.name for formal in schema(op).formals]
    numbers = [value for kind, value in outline if kind in (int, float)]
    dtypes = {name: kind for name, (kind, _) in zip(names, outline, strict=True) if isinstance(kind, torch.dtype)}
    axes: list[list[float]] = [
        [*_FLOATS, *numbers] if dtype.is_floating_point else [0, 1, 2] for dtype in dtypes.values()
    ]
    seed, *columns = _grid([list(_GRADIENTS), *axes])
    named = dict(zip(names, (value for _, value in outline), strict=True))
    for (name, dtype), column in zip(dtypes.items(), columns, strict=True):
        named[name] = column.to(dtype).requires_grad_(named[name])
    wanted = {name: named[name] for name in dtypes if named[name].requires_grad}
    kept: dict[int, torch.Tensor] = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t.detach()), lambda t: t):
        result = call_aten(op, list(named.values()))
    seed, named["result"] = seed.to(result.dtype), result
    expected = torch.autograd.grad(result, list(wanted.values()), seed)
    saved = frozenset(name for name, value in named.items() if torch.is_tensor(value) and value.data_ptr() in kept)
    try:
        is_spent = not torch.autograd.grad(result, list(wanted.values()), seed)
    except RuntimeError:
        is_spent = True
    for function in RULES[schema(op).name]:
        with torch.no_grad():
            found = function(grad=seed, **named)
        if wanted.keys() <= found.keys() and all(
            torch.allclose(found[name].to(grad.dtype), grad, rtol=1e-4, atol=1e-6, equal_nan=True)
            for name, grad in zip(wanted, expected, strict=True)
        ):
            return Rule(function, saved, is_spent)
    return None


def _by_trial(node: Known, active: Collection[Value]) -> Rule | None:
    def outline(position: int, arg: Any) -> tuple[Any, Any]:
        if is_tensor(arg):
            return arg.dtype, arg in active
        if isinstance(arg, Value):
            arg = {Kind.FLOAT: position - 0.5, Kind.INT: position, Kind.BOOL: True}[arg.kind]
        return type(arg), arg

    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            return _tried(node.op, tuple(map(outline, range(len(node.args)), node.args)))
    except RuntimeError:
        return None


def _by_table(node: Known, active: Collection[Value]) -> Rule:
    saved = {"self", "result"} if node.name in ("amax", "amin", "max", "min") else set()
    if node.name == "linear":
        saved = {name for name, other in zip(("weight", "input"), node.args, strict=False) if other in active}
    return Rule(RULES[node.name][0], frozenset(saved), bool(saved))


def rule_for(typed: Typed, node: Known, active: Collection[Value]) -> Rule | None:
    """`active` has the arguments that need a gradient."""
    if node.name not in RULES:
        return None
    is_reduction = node.name in REDUCTIONS and "other" not in node.named
    rule = (_by_table if is_view(node) or is_reduction or node.name == "linear" else _by_trial)(node, active)
    if rule is not None and any(isinstance(arg, Value) and not is_tensor(arg) for arg in node.args):
        # The trial had constants for these numbers.
        scratch = typed.unchecked(typed.dims, node.location)
        named = {**node.named, "grad": node.results[0], "result": node.results[0]}
        try:
            rule.function(**{name: traced(scratch, arg) for name, arg in named.items()})
        except Untyped:
            return None
    return rule
