"""`grid_sample` on images, in the steps of eager's kernel. ONNX's GridSample differs where anything isn't finite."""

from typing import Any

import torch

from ..graph import Graph, Tensor
from .arithmetic import trunc
from .resampling import cubic_weight
from .table import rule

# How ATen names the modes.
_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _padded(at: Tensor, size: Tensor, padding: int, corners: bool) -> Tensor:
    """Where a position leads to under that padding. A NaN leads to 0, unless the padding is zeros."""
    if padding == _REFLECTION:
        low, period = (0, (size - 1) * 2) if corners else (-0.5, size * 2)
        distance = abs(at - low)
        rest = distance - trunc(distance / period) * period
        at = rest.minimum(period - rest) + low
    return at if padding == _ZEROS else at.graph.where(at > 0, at, 0).minimum(size - 1)


def _taps(position: Tensor, size: Tensor, mode: int, padding: int, corners: bool) -> list[tuple[Tensor, Any]]:
    """Along one dimension: the places that are read, as floats, and their weights."""
    at = (position + 1) * ((size - 1) / 2) if corners else (position + 1) * (size / 2) - 0.5
    if mode == _NEAREST:
        return [(_padded(at, size, padding, corners).op("Round"), 1)]
    at = _padded(at, size, padding, corners) if mode == _BILINEAR else at
    first = at.op("Floor")
    rest = at - first
    if mode == _BILINEAR:
        return [(first, 1 - rest), (first + 1, rest)]
    return [(_padded(first + step, size, padding, corners), cubic_weight(abs(rest - step))) for step in (-1, 0, 1, 2)]


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


@rule("grid_sampler_2d")
def _grid_sample(g: Graph, out: Any, x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    batch, channels, height, width = x.shape
    count = grid.shape[1] * grid.shape[2]
    pixels, points = x.widened().reshape(batch, channels, height * width), grid.widened().reshape(batch, 1, count, 2)
    sizes = [g.value(size, points.dtype) for size in (width, height)]
    columns, rows = (_taps(points.take(dim, 3), size, *settings) for dim, size in enumerate(sizes))

    def read(row: Tensor, column: Tensor) -> Tensor:
        inside = (row >= 0) & (row < sizes[1]) & (column >= 0) & (column < sizes[0])
        place = g.where(inside, row, 0).to(torch.int64) * width + g.where(inside, column, 0)
        return g.where(inside, pixels.op("GatherElements", place.expand(batch, channels, count), axis=2), 0)

    def line(row: Tensor) -> Tensor:
        return _sum([read(row, column) * weight for column, weight in columns])

    return _sum([line(row) * weight for row, weight in rows]).reshape(*out.shape)
