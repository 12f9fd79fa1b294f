"""Where the lines and labels of a plot go, in the pixels of an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .plot import Curve, Plot

WIDTH, HEIGHT = 520, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 506, 22, 230
# Beyond this the difference of two values could overflow.
_LARGEST = 1e300


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def shows(self, value: float) -> bool:
        return abs(value) < _LARGEST and (value > 0 or not self.log)

    def pixel(self, value: float) -> float:
        fraction = ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        step = max(step, 1) if whole or self.log else step
        values = [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        values = [10.0**value for value in values] if self.log else values
        return [(self.pixel(value), _label(value, whole)) for value in values]


def _label(value: float, whole: bool) -> str:
    if whole and abs(value) < 1e9:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value:.5g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _axis(values: Sequence[float], start: float, end: float, margin: float, log: bool = False) -> _Axis:
    scaled = [math.log10(value) for value in values if value > 0] if log else values
    low, high = min(scaled, default=0.0), max(scaled, default=1.0)
    if high - low <= max(1e-4 * abs(high), 1 / _LARGEST):
        spread = max(abs(high) / 10, 1 / _LARGEST) if high else 1.0
        low, high = low - spread, high + spread
    extra = margin * (high - low)
    return _Axis(low - extra, min(high + extra, 300) if log else high + extra, start, end, log)


def _path(curve: Curve, x_axis: _Axis, y_axis: _Axis) -> str:
    parts, joined = [], False
    for x, y in zip(curve.x, curve.y, strict=False):
        visible = x_axis.shows(x) and y_axis.shows(y)
        if visible:
            # `h0` with round caps makes a dot of a point that has gaps on both sides.
            point = f"{x_axis.pixel(x):g} {y_axis.pixel(y):g}"
            parts.append(f"L{point}" if joined else f"M{point}h0")
        joined = visible
    return "".join(parts)


class Drawing:
    def __init__(self, plot: Plot) -> None:
        xs = [x for x in (*(x for c in plot.curves for x in c.x), *(m.x for m in plot.marks)) if abs(x) < _LARGEST]
        ys = [y for curve in plot.curves for y in curve.y if abs(y) < _LARGEST]
        positive = [y for y in ys if y > 0]
        self.log = plot.prefer_log and bool(positive) and min(ys) >= 0 and max(positive) >= 100 * min(positive)
        x_axis, y_axis = _axis(xs, LEFT, RIGHT, 0.01), _axis(ys, BOTTOM, TOP, 0.05, self.log)
        self.plot = plot
        self.x_ticks, self.y_ticks = x_axis.ticks(whole=all(x == int(x) for x in xs)), y_axis.ticks()
        self.lines = [(curve, _path(curve, x_axis, y_axis)) for curve in plot.curves]
        # Each is a position, the height of its label, and the index of its finding. Close labels go under each other.
        self.marks: list[tuple[float, float, int]] = []
        for mark in plot.marks:
            if x_axis.shows(mark.x):
                x = x_axis.pixel(mark.x)
                crowd = sum(abs(x - other) < 18 for other, _, _ in self.marks)
                self.marks.append((x, TOP - 10 + 19 * (crowd % 11), mark.finding))
