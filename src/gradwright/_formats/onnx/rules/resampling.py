"""Average pooling, interpolation and padding by reflection, forward and backward, at any size.

Along each dimension, an output is a weighted sum of a few inputs. So one description of those taps gives both
directions, in any dtype, with ATen's own rounding of positions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...._torch_private.tracing import is_certain
from ..graph import Graph, Lacking, Tensor
from ..interpolation import NAMES
from .convolution import per_dimension
from .indexing import places_in, put
from .pairs import exact_product
from .table import rule


class _Taps(NamedTuple):
    """The inputs that each output mixes.

    `places` has a row for each output, or is a vector where that copies one input.
    """

    places: Tensor
    weights: Tensor | None = None
    # False for taps that must not count even if their input is NaN.
    used: Tensor | None = None


# From a dimension's number among those that change, the sizes of its input and output, and the dtype.
_Plan = Callable[[int, Tensor, Tensor, torch.dtype], _Taps]


def _weighted(x: Tensor, taps: _Taps, trailing: int) -> Tensor:
    assert taps.weights is not None
    more = range(2, 2 + trailing)
    x = x * taps.weights.unsqueeze(*more)
    return x if taps.used is None else x.graph.where(taps.used.unsqueeze(*more), x, 0)


def _resample(x: Tensor, sizes: Sequence[Any], plan: _Plan, backward: bool) -> Tensor:
    """`x` with `sizes` as its last dimensions."""
    g, rank, given = x.graph, x.rank, x.dtype
    x = x.widened()
    for number, size in enumerate(sizes):
        dim = rank - len(sizes) + number
        old, new = x.size(dim), g.value(size, torch.int64)
        taps = plan(number, *((new, old) if backward else (old, new)), x.dtype)
        if taps.weights is not None and not given.is_floating_point:
            raise Lacking("it averages or interpolates integers")
        if backward:
            zeros = g.full([x.sizes(0, dim), new, x.sizes(dim + 1)], 0, x.dtype)
            values = x if taps.weights is None else _weighted(x.unsqueeze(dim + 1), taps, rank - dim - 1)
            x = put(zeros, places_in(zeros).take(taps.places, dim), values, "add")
        else:
            x = x.take(taps.places, dim)
            x = x if taps.weights is None else _weighted(x, taps, rank - dim - 1).reduce("Sum", [dim + 1])
    return x


def _both(name: str, count: int, planner: Callable[..., _Plan]) -> None:
    """Backward takes the gradient, and then forward's arguments."""
    rule(f"{name}.")(lambda g, out, x, *args: _resample(x, out.shape[-count:], planner(count, *args), False))
    rule(f"{name}_backward")(
        lambda g, out, grad, x, *args: _resample(grad, out.shape[-count:], planner(count, *args), True)
    )


def _span(start: Tensor, end: Tensor, size: Tensor, taps: Any, weight: Tensor) -> _Taps:
    places = start.unsqueeze(1) + start.graph.arange(taps)
    used = (places >= 0) & (places < end.minimum(size).unsqueeze(1))
    return _Taps(places.maximum(0).minimum(size - 1), weight.unsqueeze(1), used)


def _average(count: int, kernel: Any, stride: Any, padding: Any, ceil: bool, with_padding: bool, divisor: Any) -> _Plan:
    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        taps, step, pad = (per_dimension(given, count)[number] for given in (kernel, stride or kernel, padding))
        start = old.graph.arange(new) * step - pad
        end = (start + taps).minimum(old + pad)
        area = end - start if with_padding else end.minimum(old) - start.maximum(0)
        area = area if divisor is None else area * 0 + (1 if number else divisor)
        return _span(start, end, old, taps, area.to(dtype).op("Reciprocal"))

    return plan


def _adaptive(count: int, *_: Any) -> _Plan:
    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        steps = old.graph.arange(new)
        start, end = steps * old / new, ((steps + 1) * old + new - 1) / new
        return _span(start, end, old, (old + new - 1) / new + 1, (end - start).to(dtype).op("Reciprocal"))

    return plan


def _ratio(old: Tensor, new: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    return old.graph.value(1 / scale, dtype) if scale else old.to(dtype) / new


def _centres(steps: Tensor, ratio: Tensor) -> Tensor:
    """`(steps + 0.5) * ratio - 0.5`, rounded once as in eager. Whether that is a whole number decides what is read."""
    product, dropped = exact_product(steps.to(ratio.dtype) + 0.5, ratio)
    return product - 0.5 + dropped


def _copies_pixels(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """Whether eager enlarges `x` to `sizes` with its kernel for channels last, which it also takes for small images."""
    g, has_channels_last = x.graph, x.rank > 3 and is_certain(x.fake.stride(1) == 1)
    chosen = x.size(1) > 3 if has_channels_last else g.value(False, torch.bool)
    return chosen | (g.value(sum(sizes), torch.int64) <= 128) if x.rank == 4 else chosen


def _nearest(exact: bool, copies_pixels: Tensor, scales: Sequence[float | None]) -> _Plan:
    """Eager has two ways to find a place."""
    g = copies_pixels.graph

    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        def place(at: Tensor) -> Tensor:
            return at.to(torch.float32).op("Floor").to(torch.int64).minimum(old - 1)

        steps = g.arange(new)
        short = _ratio(old, new, scales[number], torch.float32)
        ratio = _ratio(old, new, scales[number], torch.float64) if dtype is torch.float64 else short
        if exact:
            by_pixel = place((steps.to(torch.float32) + 0.5) * short)
            general = place(_centres(steps, ratio).maximum(0) + 0.5)
        else:
            by_pixel = g.where(new.eq(old), steps, g.where(new.eq(old * 2), steps / 2, place(short * steps)))
            general = place(ratio * steps)
        return _Taps(g.where(copies_pixels, by_pixel, general))

    return plan


def cubic_weight(gap: Tensor, bend: float = -0.75) -> Tensor:
    """Of an input that lies up to 2 from the position."""
    near = (gap * (bend + 2) - (bend + 3)) * gap * gap + 1
    far = ((gap * bend - 5 * bend) * gap + 8 * bend) * gap - 4 * bend
    return gap.graph.where(gap <= 1, near, far)


def _interpolation(cubic: bool, corners: bool, scales: Sequence[float | None]) -> _Plan:
    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        g = old.graph
        steps = g.arange(new).unsqueeze(1)
        if corners:
            at = _corner_ratio(old, new, dtype) * steps
        else:
            at = _centres(steps, _ratio(old, new, scales[number], dtype))
        at = at if cubic else g.where(old.eq(new), steps, at.maximum(0), dtype)
        first = at.to(torch.float32).op("Floor").to(torch.int64).minimum(old - 1)
        rest = (at - first).maximum(0).minimum(1)
        if cubic:
            places, weights = first + [-1, 0, 1, 2], cubic_weight(abs(rest - [-1, 0, 1, 2]))  # noqa: RUF005
        else:
            # Where the size stays, the tap without weight reads the same input, and not the next.
            places, weights = g.concat([first, first + ~old.eq(new)], 1), g.concat([1 - rest, rest], 1)
        return _Taps(places.maximum(0).minimum(old - 1), weights)

    return plan


def _corner_ratio(old: Tensor, new: Tensor, dtype: torch.dtype) -> Tensor:
    return old.graph.where(new > 1, (old - 1).to(dtype) / (new - 1), 0)


def _nearest_integer(x: Tensor) -> Tensor:
    """A half goes up. Adding 0.5 could round."""
    below = x.op("Floor")
    return below.to(torch.int64) + (x - below >= 0.5)


def _antialiased(cubic: bool, corners: bool, scales: Sequence[float | None]) -> _Plan:
    """The filter is stretched to the size of an output's pixel, and its weights are made to add up to 1."""

    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        g = old.graph
        ratio = _corner_ratio(old, new, dtype) if corners else _ratio(old, new, scales[number], dtype)
        stretch, steps = ratio.maximum(1), g.arange(new).unsqueeze(1)
        reach, centre = stretch * (2 if cubic else 1), ratio * (steps.to(dtype) + 0.5)
        start, end = map(_nearest_integer, (centre - reach, centre + reach))
        places = start.maximum(0) + g.arange(reach.op("Ceil") * 2 + 1)
        offsets = places.to(dtype) - centre + 0.5
        used, gap = places < end.minimum(old), abs(offsets * (1 / stretch))
        weights = g.where(used & (gap < (2 if cubic else 1)), cubic_weight(gap, -0.5) if cubic else 1 - gap, 0)
        total = weights.reduce("Sum", [1], True)
        return _Taps(places.minimum(old - 1), weights / g.where(total.eq(0), 1, total), used)

    return plan


def _copying(plan: _Plan, is_copy: Callable[[Tensor, Tensor], Tensor]) -> _Plan:
    """`plan`, except at the sizes where eager takes a shortcut and copies, whatever the scale."""

    def shortened(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        g, (places, weights, used), copies = old.graph, plan(number, old, new, dtype), is_copy(old, new)
        return _Taps(
            g.where(copies, g.arange(new).unsqueeze(1), places),
            g.where(copies, 1, weights),
            g.where(copies, g.arange(places.size(1)).eq(0).unsqueeze(0), True if used is None else used),
        )

    return shortened


@rule("gradwright_onnx::interpolate")
def _interpolate(g: Graph, out: Any, x: Tensor, sizes: Sequence[Any], backward: bool, *settings: Any) -> Tensor:
    name, corners, scales = settings
    if "nearest" in name:
        plan = _nearest("exact" in name, g.value(True, torch.bool) if backward else _copies_pixels(x, sizes), scales)
    elif name.endswith("_aa"):
        plan = _antialiased("cubic" in name, corners, scales)
        if not backward:
            plan, (height, width) = _copying(plan, Tensor.eq), (g.value(size, torch.int64) for size in sizes)
            # There eager gives every row the weights of the first.
            is_column = width.eq(1) & (height > 1) & ~height.eq(x.size(2))
            g.assume(~is_column, "no image is antialiased to a single column of another height")
    else:
        plan = _interpolation("cubic" in name, corners, scales)
        if "cubic" in name and backward:
            plan = _copying(plan, lambda *_: x.sizes(2).eq(g.ints(sizes)).all())
    return _resample(x, sizes, plan, backward)


def _interpolation_backward(name: str, g: Graph, out: Any, grad: Tensor, _: Any, sizes: Any, *rest: Any) -> Tensor:
    corners, scales = (False, rest) if "nearest" in name else (rest[0], rest[1:])
    return _interpolate(g, out, grad, sizes[2:], True, name, corners, scales)


def _border(reflect: bool, count: int, widths: Sequence[Any]) -> _Plan:
    def plan(number: int, old: Tensor, new: Tensor, dtype: torch.dtype) -> _Taps:
        at = old.graph.arange(new) - widths[2 * (count - 1 - number)]
        return _Taps(old - 1 - abs(old - 1 - abs(at)) if reflect else at.maximum(0).minimum(old - 1))

    return plan


for _name in NAMES:
    rule(f"{_name}_backward")(functools.partial(_interpolation_backward, _name))
for _count in (1, 2, 3):
    _both(f"reflection_pad{_count}d", _count, functools.partial(_border, True))
    _both(f"replication_pad{_count}d", _count, functools.partial(_border, False))
for _count in (2, 3):
    _both(f"avg_pool{_count}d", _count, _average)
    _both(f"_adaptive_avg_pool{_count}d", _count, _adaptive)
