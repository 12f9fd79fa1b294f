"""A forward that iterates to a tolerance is only that near the solution, whose derivative its backward gives."""

import math
import sys
from typing import Any

from torch import Tensor

from .pair import Pair, typical

# A forward that jumps by more than this share of its output is no approximation of a smooth one.
_LOOSEST = 0.02
# Multiples of the example, nearest first, at which a solver may need another number of iterations.
_FACTORS = (0.8, 1.5, 0.3, 4.0, 0.03, 30.0, 1e-3)


def _calls(pair: Pair, x: Tensor) -> int:
    """How much work forward does at `x`."""
    count = 0

    def tally(frame: Any, event: str, arg: Any) -> None:
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        pair.value(x)
    finally:
        sys.setprofile(None)
    return count


def last_correction(pair: Pair) -> float:
    """The relative jump in the output where forward takes one more iteration. 0 if there is no such place."""
    if sys.getprofile() is not None:
        return 0.0
    near, work = 1.0, _calls(pair, pair.x)
    far = next((factor for factor in _FACTORS if _calls(pair, factor * pair.x) != work), None)
    if far is None:
        return 0.0
    for _ in range(30):
        middle = (near + far) / 2
        near, far = (middle, far) if _calls(pair, middle * pair.x) == work else (near, middle)
    before, after = pair.value(near * pair.x), pair.value(far * pair.x)
    jump = float((after - before).abs().max()) / (typical(pair.value(pair.x)) or math.inf)
    return jump if jump < _LOOSEST else 0.0
