"""Symbolic sizes and numbers, computed from their formulas and from the shapes of the tensors at hand."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..._torch_private.onnx import formula
from .graph import Graph, Lacking, Tensor
from .rules.arithmetic import floor_divide, integer_power, remainder, trunc


def _real(x: Tensor) -> Tensor:
    real = x.to(torch.float64)
    if x.dtype is not torch.float64:
        x.graph.floats.note_scalar(real, x)
    return real


def _whole(step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: (step(x) if x.dtype.is_floating_point else x).to(torch.int64)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    return base**exponent if base.dtype.is_floating_point else integer_power(base, exponent)


def _folded(step: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(step, operands)


# By the name of SymPy's class, or of PyTorch's addition to it.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(Tensor.maximum),
    "Min": _folded(Tensor.minimum),
    "And": _folded(operator.and_),
    "Or": _folded(operator.or_),
    "Not": operator.invert,
    "Abs": abs,
    "Identity": lambda x: x,
    "Equality": Tensor.eq,
    "Unequality": lambda a, b: ~a.eq(b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), remainder),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _real(a) / b),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorToInt", "floor"), _whole(lambda x: x.op("Floor"))),
    **dict.fromkeys(("CeilToInt", "ceiling"), _whole(lambda x: x.op("Ceil"))),
    "RoundToInt": _whole(lambda x: x.op("Round")),
    "TruncToInt": lambda x: x.to(torch.int64),
    "TruncToFloat": trunc,
    "ToFloat": _real,
    "OpaqueUnaryFn_sqrt": lambda x: _real(x).op("Sqrt"),
}


def note_sizes(tensor: Tensor) -> None:
    """From now on, `tensor` gives those of its symbolic sizes that nothing else does."""
    known = tensor.graph.scope.known
    for dim, size in enumerate(tensor.shape):
        if isinstance(size, torch.SymInt) and not all(symbol in known for symbol in formula(size).free_symbols):
            known.setdefault(formula(size), functools.partial(tensor.size, dim))


def note_number(number: Any, value: Tensor) -> None:
    """`value` holds `number`, which `.item()` gave."""
    expression = formula(number)
    if isinstance(number, torch.SymBool) and len(expression.free_symbols) == 1:
        (expression,) = expression.free_symbols
    held = _real(value) if isinstance(number, torch.SymFloat) else value.to(torch.int64)
    value.graph.scope.known.setdefault(expression, lambda: held)


def _part_of_product(g: Graph, product: Any) -> tuple[Any, Any] | None:
    """SymPy merges `2 * (a * b)`, where only `a * b` may be at hand."""
    for known in g.scope.known:
        if known.is_Mul and (rest := product / known).as_numer_denom()[1] == 1:
            return known, rest
    return None


def compute(g: Graph, expression: Any, missing: Callable[[Any], Tensor]) -> Tensor:
    """`missing` is asked for a symbol that no tensor at hand has."""
    name = type(expression).__name__
    if expression in g.scope.known:
        return g.scope.known[expression]()
    if name in ("BooleanTrue", "BooleanFalse"):
        return g.value(bool(expression), torch.bool)
    if expression.is_Symbol:
        return missing(expression)
    if expression.is_Number:
        return (
            g.value(int(expression), torch.int64)
            if expression.is_Integer
            else g.value(float(expression), torch.float64)
        )
    if name == "Piecewise":
        pairs = [[compute(g, part, missing) for part in pair.args] for pair in expression.args]
        return functools.reduce(lambda rest, pair: g.where(pair[1], pair[0], rest), pairs[-2::-1], pairs[-1][0])
    if name not in _FUNCTIONS:
        raise Lacking(f"a size is computed with {name}")
    parts = (name == "Mul" and _part_of_product(g, expression)) or expression.args
    operands = [compute(g, part, missing) for part in parts]
    for part, x in zip(parts, operands, strict=True):
        if part.free_symbols and x.dtype is torch.int64 and all(s.name.startswith("s") for s in part.free_symbols):
            g.floats.note_size(x, bool(part.is_nonnegative))
    if any(x.dtype.is_floating_point for x in operands) or (name == "Pow" and not expression.exp.is_nonnegative):
        operands = [_real(x) for x in operands]
    return _FUNCTIONS[name](*operands)
