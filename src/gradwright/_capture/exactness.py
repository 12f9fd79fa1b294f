"""Guards that keep recorded arithmetic Python's.

Python raises on a division by zero, and its integers have no limit. A file computes in 64 bits, and where those would
give another number, it raises. The tests are made on floats, which an exported graph checks without fixing a size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._ir.errors import Mirror
from .._ir.graph import Kind, Value
from .._ir.primitives import DIVISIONS, INT_LIMIT, PARTIAL_MATH, WHOLE, WHOLE_FLOATS
from .ranges import Range, outcome, range_of

if TYPE_CHECKING:
    from .recorder import Recorder


class Checks:
    """The guards for one operation. Its operands are what the user's code holds, and `text` says what it is."""

    def __init__(self, recorder: Recorder, name: str, operands: Sequence[Any], text: str) -> None:
        self.recorder, self.name, self.operands, self.text = recorder, name, operands, text
        self.args = recorder.arg(operands)
        self.ranges = [range_of(recorder, arg) for arg in self.args]
        self.on_ints = all(type(arg) is int or getattr(arg, "kind", None) is Kind.INT for arg in self.args)

    def _require(self, condition: Any, problem: str) -> None:
        nodes = self.recorder.scopes[-1].block.nodes
        count = len(nodes)
        self.recorder.guard(condition, f"{self.text} {problem}", mirrors_raise=True)
        nodes[count:] = [Mirror(**vars(guard)) for guard in nodes[count:]]

    def _float(self, number: Any) -> Any:
        return self.recorder.prim("float", number) if self.on_ints else number

    def _compare(self, number: Any, name: str, bound: float) -> Any:
        """Compares the magnitude of a float."""
        return self.recorder.prim(name, self.recorder.prim("abs", number), float(bound))

    def before(self) -> None:
        prim, name, first, last = self.recorder.prim, self.name, self.operands[0], self.operands[-1]
        if name in DIVISIONS and self.ranges[1].holds(0):
            self._require(prim("ne", self._float(last), 0.0), "divides by zero")
        if name in DIVISIONS and self.on_ints and self.ranges[0].holds(-INT_LIMIT) and self.ranges[1].holds(-1):
            # The processor would end the process.
            others = prim("gt", self._float(first), -float(INT_LIMIT)), prim("ne", self._float(last), -1.0)
            self._require(prim("or", *others), "needs more than 64 bits")
        if name in WHOLE and not self.ranges[0].is_below(INT_LIMIT):
            self._require(self._compare(first, "lt", INT_LIMIT), "is undefined, or needs more than 64 bits")
        if name in ("floordiv", "mod", *WHOLE):
            for operand, arg in zip(self.operands, self.args, strict=True):
                if isinstance(arg, Value) and arg in self.recorder.int_or_float:
                    self.keeps_digits(operand)

    def keeps_digits(self, number: Any) -> None:
        """`number` is a float where Python may have an int."""
        if not range_of(self.recorder, self.recorder.arg(number)).is_below(WHOLE_FLOATS):
            self._require(self._compare(number, "lt", WHOLE_FLOATS), "needs more than the 53 bits of a float")

    def is_decided(self, left: Any, right: Any) -> None:
        """`left` and `right` are compared as floats, though one is an int. They may be equal only through rounding."""
        if not any(each.is_below(WHOLE_FLOATS) for each in self.ranges):
            prim = self.recorder.prim
            differ = prim("not", self._compare(prim("sub", left, right), "le", 0))
            self._require(prim("or", differ, self._compare(left, "lt", WHOLE_FLOATS)), "needs more than 53 bits")

    def after(self, result: Any) -> None:
        prim, known = self.recorder.prim, outcome(self.name, self.ranges)
        if self.on_ints and self.name in ("add", "sub", "mul", "neg", "abs") and not _is_below(known, INT_LIMIT):
            # A result that has wrapped around is off by at least 2**64.
            error = prim("sub", prim(self.name, *map(self._float, self.operands)), self._float(result))
            self._require(self._compare(error, "lt", INT_LIMIT), "needs more than 64 bits")
        if self.name in PARTIAL_MATH and not _is_below(known, math.inf):
            self._require(self._is_defined(result), "is undefined or overflows")

    def _is_defined(self, result: Any) -> Any:
        """Python raises for a NaN made from numbers and an inf made from finite ones. C returns them."""
        if any(not isinstance(arg, Value) and not math.isfinite(arg) for arg in self.args):
            return True
        prim, fine = self.recorder.prim, self._compare(result, "lt", math.inf)
        for operand, arg, known in zip(self.operands, self.args, self.ranges, strict=True):
            if isinstance(arg, Value) and not known.is_below(math.inf):
                is_nan = prim("not", self._compare(operand, "le", math.inf))
                stays = prim("and", self._compare(operand, "eq", math.inf), self._compare(result, "le", math.inf))
                fine = prim("or", prim("or", fine, is_nan), stays)
        return fine


def _is_below(known: Range | None, magnitude: float) -> bool:
    return known is not None and known.is_below(magnitude)
