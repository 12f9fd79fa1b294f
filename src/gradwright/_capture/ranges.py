"""What values a recorded number can have, so that a guard which could never fail is left out."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._ir.graph import If, Kind, Node, Prim, Value
from .._ir.primitives import INT_LIMIT, PRIMITIVES

if TYPE_CHECKING:
    from .recorder import Recorder

# No tensor with memory of its own is this long. An expanded one may be, in the formats that check every operation.
MAX_SIZE = 2**48
# For each operand, these only rise or only fall with it. So their extremes lie at the corners.
_MONOTONIC = ("add", "sub", "mul", "neg", "float", "int", "floor", "ceil", "round", "sqrt", "exp", "log", "log2")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    may_be_nan: bool = False
    # For a product of some of one tensor's sizes: the value that they are read from, and their dimensions.
    sizes_of: Value | None = None
    dims: frozenset[int] = frozenset()

    def holds(self, number: float) -> bool:
        return self.low <= number <= self.high

    def is_below(self, magnitude: float) -> bool:
        return not self.may_be_nan and -magnitude < self.low and self.high < magnitude


_ANY = {Kind.FLOAT: Range(-math.inf, math.inf, True), Kind.INT: Range(-INT_LIMIT, INT_LIMIT - 1)}
_known: weakref.WeakKeyDictionary[Value, Range] = weakref.WeakKeyDictionary()


def range_of(recorder: Recorder, arg: Any) -> Range:
    """`arg` is an argument of a node."""
    if not isinstance(arg, Value):
        return Range(arg, arg) if arg == arg else _ANY[Kind.FLOAT]
    if arg not in _known:
        node = _definition(recorder, arg)
        found = None if node is None else _of_result(recorder, node, arg)
        if found is None or (arg.kind is Kind.INT and not found.is_below(INT_LIMIT)):
            found = _ANY.get(arg.kind, Range(0, 1))
        _known[arg] = found
    return _known[arg]


def set_range(value: Value, low: float, high: float) -> None:
    _known[value] = Range(low, high)


def _definition(recorder: Recorder, value: Value) -> Node | None:
    return next((node for node in reversed(recorder.home(value).block.nodes) if value in node.results), None)


def _of_result(recorder: Recorder, node: Node, value: Value) -> Range | None:
    if isinstance(node, If):
        sides = [range_of(recorder, block.results[node.results.index(value)]) for block in node.blocks]
        return Range(min(s.low for s in sides), max(s.high for s in sides), any(s.may_be_nan for s in sides))
    if not isinstance(node, Prim):
        return None
    if node.name == "size" or (node.name == "get" and _is_shape(recorder, node.args[0])):
        source, dim = node.args
        return Range(0, MAX_SIZE, False, source, frozenset([dim])) if type(dim) is int else Range(0, MAX_SIZE)
    if node.name in ("numel", "dim", "length", "stride"):
        return Range(0, MAX_SIZE)
    if PRIMITIVES[node.name].reads is not None or node.name == "get" or value.kind not in _ANY:
        return None
    return outcome(node.name, [range_of(recorder, arg) for arg in node.args])


def _is_shape(recorder: Recorder, value: Any) -> bool:
    node = _definition(recorder, value) if isinstance(value, Value) else None
    if not isinstance(node, Prim):
        return False
    return node.name == "sizes" or (node.name == "slice" and _is_shape(recorder, node.args[0]))


def outcome(name: str, operands: list[Range]) -> Range | None:
    """The range of a primitive's result. None if that is unknown, or if it may raise."""
    first, last = operands[0], operands[-1]
    may_be_nan = any(operand.may_be_nan for operand in operands)
    if name in ("min", "max"):
        low, high = (PRIMITIVES[name].run(*ends) for ends in ((first.low, last.low), (first.high, last.high)))
        if last.may_be_nan:
            # Beside a NaN, Python picks the first.
            low, high = min(low, first.low), max(high, first.high)
        return Range(low, high, first.may_be_nan)
    if name == "abs":
        return Range(max(first.low, -first.high, 0), max(-first.low, first.high), may_be_nan)
    if name == "mod" and last.low > 0:
        return Range(0, last.high, may_be_nan or not first.is_below(math.inf))
    if name == "mul" and _are_other_sizes(first, last):
        # PyTorch has checked the product of all of a tensor's sizes.
        return Range(0, MAX_SIZE, False, first.sizes_of, first.dims | last.dims)
    divides = name in ("truediv", "floordiv") and not last.holds(0)
    if not (name in _MONOTONIC or divides or (name == "pow" and first.low >= 0 and last.low > 0)):
        return None
    corners: list[tuple[float, ...]] = [(a,) for a in (first.low, first.high)]
    if len(operands) == 2:
        corners = [(a, b) for (a,) in corners for b in (last.low, last.high)]
    try:
        results = [PRIMITIVES[name].run(*corner) for corner in corners]
    except (ArithmeticError, ValueError):
        return None
    if any(result != result for result in results):
        return None
    return Range(min(results), max(results), may_be_nan or not all(map(math.isfinite, results)))


def _are_other_sizes(first: Range, second: Range) -> bool:
    """A dimension that is counted from the end may be any of those that are counted from the start."""
    dims = first.dims | second.dims
    counted_alike = len({dim < 0 for dim in dims}) == 1
    return counted_alike and first.sizes_of is second.sizes_of is not None and first.dims.isdisjoint(second.dims)
