"""The forward, its numerical slope and the backward of an elementwise Function, for designing a surrogate."""

import contextlib
import math

import torch
from torch import Tensor

from .._report.plot import Curve, Plot
from .mapping import noise
from .pair import Pair, flat
from .slopes import Point
from .subject import Subject

_POINTS, _AREA_POINTS = 401, 20_000
# For a Function that insists on the example's shape, each point is one run.
_LARGEST_SWEPT = 4096


def _is_elementwise(pair: Pair) -> bool:
    """Whether moving some elements leaves the outputs at all the other places as they were."""
    output = pair.results[pair.outputs[0]]
    if pair.like.shape != output.shape or pair.like.is_complex() or output.is_complex():
        return False
    y = pair.value(pair.x)
    for seed in range(6):
        moved = noise(pair.x, seed) > 0
        changed = pair.value(torch.where(moved, pair.x * noise(pair.x, 10 + seed) + 1, pair.x))
        if not torch.allclose(changed[~moved], y[~moved], equal_nan=True):
            return False
    return True


def _curves(pair: Pair, x: Tensor, step: float) -> Tensor:
    site = Point(pair, x)
    slope = site.slope(torch.ones_like(x), step)
    smooth = slope.error <= 0.05 * slope.value.abs() + 100 * slope.floor + 1e-3 * slope.size
    return torch.stack([site.y, slope.value.where(smooth, math.nan), pair.gradient(x, torch.ones_like(x))])


def _widened(subject: Subject, pair: Pair, grid: Tensor) -> Pair:
    """The pair with `grid` as its input. Every other tensor is held at its first element."""
    shape = (*[1] * (pair.like.dim() - 1), len(grid))
    args = [a.flatten()[:1].expand(shape) if isinstance(a, Tensor) and a.numel() > 1 else a for a in subject.args]
    args[subject.sources[pair.source]] = grid.reshape(shape).to(pair.like)
    wide = subject.variant(tuple(args))
    return Pair(wide, pair.source, pair.outputs, wide.values(wide.point))


def area_beside_height(subject: Subject, pair: Pair) -> str:
    """For a step, a sentence that compares the area under backward with what forward rises by. Else nothing.

    A true derivative has the area of its rise, so their ratio is the factor by which the surrogate scales gradients.
    """
    values = pair.x[pair.x.isfinite()]
    # The Function need not run on other values, or on another shape.
    with contextlib.suppress(Exception):
        low, high = float(values.min()), float(values.max())
        for margin in (0.1 * (high - low), 1.0 + high - low) if _is_elementwise(pair) else ():
            grid = torch.linspace(low - margin, high + margin, _AREA_POINTS, dtype=torch.float64)
            wide = _widened(subject, pair, grid)
            y, slope = wide.value(grid), wide.gradient(grid, torch.ones_like(grid))
            height, area, steps = float(y[-1] - y[0]), float(torch.trapezoid(slope, grid)), int((y.diff() != 0).sum())
            # Noise has no steps to count.
            if height and math.isfinite(height + area) and steps < _AREA_POINTS / 10:
                rise = f"the step has height {height:.3g}" if steps == 1 else f"{steps} steps rise by {height:.3g}"
                return f". From {grid[0]:.3g} to {grid[-1]:.3g}, backward has area {area:.3g} where {rise}"
    return ""


def _on_grid(subject: Subject, pair: Pair, grid: Tensor, step: float) -> Tensor:
    try:
        curves = _curves(_widened(subject, pair, grid), grid, step)
        if torch.allclose(curves[0, 200], pair.value(torch.full_like(pair.x, float(grid[200])))[0], equal_nan=True):
            return curves
    except Exception:
        pass
    if len(pair.x) > _LARGEST_SWEPT:
        return torch.full((3, _POINTS), math.nan)
    return torch.stack([_curves(pair, torch.full_like(pair.x, float(t)), step)[:, 0] for t in grid], dim=1)


def plots(subject: Subject) -> list[Plot]:
    results = subject.values(subject.point)
    pairs = [Pair(subject, i, [k], results) for i in range(len(subject.point)) for k in range(len(results))]
    found = []
    for pair in (pair for pair in pairs[:4] if pair.x.isfinite().any() and _is_elementwise(pair)):
        values = flat(pair.like)[pair.x.isfinite()]
        low, high = float(values.min()), float(values.max())
        margin = 0.1 * (high - low) or max(abs(high), 1.0)
        grid = torch.linspace(low - margin, high + margin, _POINTS, dtype=torch.float64)
        y, slope, backward = _on_grid(subject, pair, grid, pair.eps ** (1 / 3) * margin).tolist()
        if any(map(math.isfinite, y)):
            x = grid.tolist()
            curves = Curve("forward", x, y), Curve("numerical slope", x, slope), Curve("backward", x, backward, True)
            found.append(
                Plot(f"{subject.output_name(pair.outputs[0]).capitalize()} against {pair.name}", pair.name, curves)
            )
    return found
