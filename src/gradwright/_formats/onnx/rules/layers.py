"""Norms and distances whose decompositions in PyTorch fix a size, or differ from eager's kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import Graph, Tensor
from .reductions import count_of, total
from .table import decomposition, rule


def _statistics(x: Tensor, dims: Sequence[int], epsilon: Any) -> tuple[Tensor, Tensor]:
    """The mean and the inverse of the standard deviation, with `dims` kept."""
    count = count_of(x, dims)
    mean = total(x, dims, True) / count
    return mean, (total((x - mean) * (x - mean), dims, True) / count + epsilon).op("Sqrt").op("Reciprocal")


def _running(mean: Tensor) -> Tensor:
    """Eager updates a running mean, which an infinite element turns into NaN."""
    return mean.graph.where(mean.isinf(), math.nan, mean)


def _by_channel(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Eager computes `x * factor + (bias - mean * factor)`. That loses digits, so this does so only where it shows."""
    g, factor = x.graph, scale if weight is None else scale * weight
    offset = g.where(factor.isinf(), -mean * factor, 0)
    return (x - g.where(factor.isinf(), 0, mean)) * factor + (offset if bias is None else offset + bias)


@rule("native_layer_norm")
def _layer_norm(g: Graph, out: Any, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, epsilon: Any) -> Any:
    mean, scale = _statistics(x.widened(), range(x.rank - len(shape), x.rank), epsilon)
    result = (x.widened() - mean) * scale
    result = result if weight is None else result * weight
    return [result if bias is None else result + bias, _running(mean), scale]


@rule("native_group_norm")
def _group_norm(g: Graph, out: Any, x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    batch, channels, area, groups, epsilon = settings
    grouped = x.widened().reshape(batch, groups, channels // groups, area)
    mean, scale = _statistics(grouped, [2, 3], epsilon)
    weight, bias = (None if y is None else y.reshape(groups, channels // groups, 1) for y in (weight, bias))
    result = _by_channel(grouped, mean, scale, weight, bias)
    return [result.reshape(x.sizes()), _running(mean).squeeze(2, 3), scale.squeeze(2, 3)]


@rule("native_batch_norm")
def _batch_norm(g: Graph, out: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    (training, _, epsilon), trailing = settings, range(1, x.rank - 1)
    if training:
        mean, scale = _statistics(x.widened(), [0, *range(2, x.rank)], epsilon)
    else:
        mean, scale = (
            mean.widened().unsqueeze(*trailing),
            (variance.widened() + epsilon).op("Sqrt").op("Reciprocal").unsqueeze(*trailing),
        )
    saved = [
        y.flatten() if training else g.full(fake.shape, 0, fake.dtype)
        for y, fake in zip((mean, scale), out[1:], strict=True)
    ]
    weight, bias = (None if y is None else y.unsqueeze(*trailing) for y in (weight, bias))
    return [_by_channel(x.widened(), mean, scale, weight, bias), *saved]


rule("_native_batch_norm_legit.no_stats")(
    lambda g, out, x, weight, bias, *settings: _batch_norm(g, out, x, weight, bias, None, None, *settings)
)
rule("_native_batch_norm_legit_no_training")(lambda g, out, *args: _batch_norm(g, out, *args[:5], False, *args[5:]))


def differences(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Of each row of `a` and each of `b`."""
    return a.unsqueeze(-2) - b.unsqueeze(-3)


@decomposition("_cdist_forward")
def _distances(a: torch.Tensor, b: torch.Tensor, p: float, *_: Any) -> Any:
    gaps = differences(a, b)
    # Unlike a norm of order 0, this doesn't count a NaN as 1.
    return gaps.abs().ceil().clamp(max=1).sum(-1) if p == 0 else torch.linalg.vector_norm(gaps, p, -1)


@decomposition("cdist")
def _cdist(a: torch.Tensor, b: torch.Tensor, p: float, mode: int | None) -> Any:
    """Beyond 25 rows, or in mode 1, eager takes a matrix product. That changes the rounding, and makes NaN of inf."""
    direct = _distances(a, b, p)
    if p != 2 or mode == 2:
        return direct
    rows = torch.full((), torch.sym_max(a.size(-2), b.size(-2)), device=a.device)
    squares = a.square().sum(-1).unsqueeze(-1) + b.square().sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return torch.where(squares.isnan() & (rows > (0 if mode == 1 else 25)), squares, direct)


@decomposition("pdist _pdist_forward")
def _pdist(x: torch.Tensor, p: float) -> Any:
    """The distances above the diagonal, row by row."""
    count = x.size(0)
    rows, places = (torch.arange(size, device=x.device) for size in (count, count * (count - 1) // 2))
    starts = rows * count - rows * (rows + 1) // 2
    row = torch.searchsorted(starts, places, right=True) - 1
    column = places - starts[row] + row + 1
    return _distances(x[row].unsqueeze(1), x[column].unsqueeze(1), p).flatten()
