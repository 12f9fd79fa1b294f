"""The data of a line plot."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """A NaN or inf in `y` is a gap in the line."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    # For a curve that may lie exactly on another.
    dashed: bool = False


@dataclass(frozen=True)
class Mark:
    """A labelled vertical line, which links to the finding with this index in the report."""

    x: float
    finding: int


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    curves: tuple[Curve, ...]
    marks: tuple[Mark, ...] = ()
    # Use a logarithmic y axis where the values are positive and span several powers of ten.
    prefer_log: bool = False
