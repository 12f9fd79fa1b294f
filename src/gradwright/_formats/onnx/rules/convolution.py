"""Convolution and max pooling, forward and backward, at any size.

ONNX Runtime convolves only float32. All else is gathered into patches, or scattered from them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..graph import Graph, Tensor
from .indexing import places_in, put
from .linalg import product
from .reductions import extreme, position_of
from .shapes import padded
from .table import rule


def per_dimension(numbers: Any, count: int) -> list[Any]:
    numbers = numbers if isinstance(numbers, list) else [numbers]
    return numbers * count if len(numbers) == 1 else numbers  # type: ignore[no-any-return]


@dataclass
class _Window:
    """A window that slides over the last dimensions. `sizes` are those of the image, and `counts` its positions."""

    g: Graph
    sizes: Sequence[Any]
    counts: Sequence[Any]
    kernel: Sequence[Any]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def __post_init__(self) -> None:
        for name in ("kernel", "stride", "padding", "dilation"):
            setattr(self, name, per_dimension(getattr(self, name), len(self.sizes)))

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.stride, "dilations": self.dilation}

    @functools.cached_property
    def places(self) -> Tensor:
        """By tap and position: the place in the flattened image, or one past its end for padding."""
        g, rank = self.g, len(self.sizes)
        place, inside = g.value(0, torch.int64), g.value(True, torch.bool)
        for dim, size in enumerate(self.sizes):
            taps = (g.arange(self.kernel[dim]) * self.dilation[dim]).unsqueeze(*range(1, 2 * rank - dim))
            at = taps + (g.arange(self.counts[dim]) * self.stride[dim] - self.padding[dim]).unsqueeze(
                *range(1, rank - dim)
            )
            place, inside = place * size + at, inside & (at >= 0) & (at < size)
        return g.where(inside, place, math.prod(self.sizes)).reshape(math.prod(self.kernel), math.prod(self.counts))

    def patches(self, x: Tensor, fill: float = 0) -> Tensor:
        """From [batch, channels, *sizes] to [batch, channels, taps, positions]."""
        return padded(x.reshape(x.sizes(0, 2), math.prod(self.sizes)), 3, [(0, 1)], fill).take(self.places, 2)

    def folded(self, patches: Tensor) -> Tensor:
        """The transpose of `patches`."""
        zeros = self.g.full([patches.sizes(0, 2), math.prod(self.sizes) + 1], 0, patches.dtype)
        sums = put(zeros, places_in(zeros).take(self.places, 2), patches, "add")
        return sums.slice(2, 0, -1).reshape(patches.sizes(0, 2), *self.sizes)


def _grouped(x: Tensor, groups: int, rows: Any, columns: Any) -> Tensor:
    return x.reshape(x.size(0), groups, rows, columns)


def _filters(weight: Tensor, groups: int) -> Tensor:
    return weight.widened().reshape(groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))


def _correlate(window: _Window, x: Tensor, weight: Tensor, groups: int) -> Tensor:
    if x.dtype is torch.float32:
        return x.op("Conv", weight.widened(), group=groups, pads=[*window.padding] * 2, **window.attributes)
    columns = _grouped(window.patches(x), groups, math.prod(weight.shape[1:]), math.prod(window.counts))
    return product(_filters(weight, groups), columns).reshape(x.size(0), weight.shape[0], *window.counts)


def _spread(window: _Window, y: Tensor, weight: Tensor, groups: int) -> Tensor:
    """The transpose of `_correlate` in its image."""
    rank, positions = len(window.sizes) + 2, math.prod(window.counts)
    if y.dtype is torch.float32:
        # The padding of the result depends on the image's size, so it can't be an attribute.
        # It waits for the guards, since an empty image would end ONNX Runtime's process.
        full = window.g.checked(y).op("ConvTranspose", weight.widened(), group=groups, **window.attributes)
        ends = [window.g.value(size, torch.int64) - full.size(dim) for dim, size in enumerate(window.sizes, 2)]
        return padded(full, rank, [(-pad, end + pad) for pad, end in zip(window.padding, ends, strict=True)])
    columns = product(
        _filters(weight, groups).permute([0, 2, 1]), _grouped(y, groups, weight.shape[0] // groups, positions)
    )
    return window.folded(columns.reshape(y.size(0), weight.shape[1] * groups, math.prod(window.kernel), positions))


def _weight_gradient(window: _Window, x: Tensor, y: Tensor, weight: Tensor, groups: int) -> Tensor:
    positions = math.prod(window.counts)
    columns = _grouped(window.patches(x), groups, math.prod(weight.shape[1:]), positions).permute([0, 1, 3, 2])
    return (
        product(_grouped(y, groups, weight.shape[0] // groups, positions), columns)
        .reduce("Sum", [0])
        .reshape(*weight.shape)
    )


@rule("convolution _convolution")
def _convolution(g: Graph, out: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = settings[:6]
    image, positions = (out.shape, x.shape) if transposed else (x.shape, out.shape)
    window = _Window(g, image[2:], positions[2:], weight.shape[2:], stride, padding, dilation)
    result = (_spread if transposed else _correlate)(window, x.widened(), weight, groups)
    return result if bias is None else result + bias.unsqueeze(*range(1, x.rank - 1))


@rule("convolution_backward")
def _convolution_backward(g: Graph, out: Any, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = settings[:6]
    image, positions = (grad, x) if transposed else (x, grad)
    window = _Window(g, image.shape[2:], positions.shape[2:], weight.shape[2:], stride, padding, dilation)
    for_input = (_correlate if transposed else _spread)(window, grad.widened(), weight, groups)
    return [
        # An output padding of a whole stride or more gives the window positions that the input didn't have.
        for_input.op("Slice", g.ints([0] * x.rank), x.sizes()) if transposed else for_input,
        _weight_gradient(window, image.widened(), positions.widened(), weight, groups),
        grad.widened().reduce("Sum", [0, *range(2, x.rank)]),
    ]


def _best_tap(patches: Tensor, inside: Tensor) -> Tensor:
    """Eager takes the last NaN, or else the first maximum that isn't padding."""
    g = patches.graph
    if not patches.dtype.is_floating_point:
        return position_of("Max", (patches.eq(extreme("Max", patches, [2], True)) & inside).to(torch.int32), 2)
    score = g.where(patches.isnan(), 2, (patches.eq(patches.reduce("Max", [2], True)) & inside).to(torch.int32))
    first, last = (score.op("ArgMax", dtype=torch.int64, axis=2, select_last_index=n) for n in (0, 1))
    return g.where(patches.isnan().any([2], True), last, first)


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(g: Graph, out: Any, x: Tensor, counts: Sequence[Any]) -> list[Tensor]:
    rank, places = len(counts), g.value(0, torch.int64)
    for dim, (size, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        steps = g.arange(count).unsqueeze(*range(1, rank - dim))
        taps = g.arange((size + count - 1) // count + 1).unsqueeze(*range(1, 2 * rank - dim))
        # A window that is shorter than the longest repeats its last element.
        places = places * size + (steps * size / count + taps).minimum(((steps + 1) * size - 1) / count)
    places = places.reshape(-1, math.prod(counts))
    patches = x.widened().reshape(1, math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:])).take(places, 2)
    tap = _best_tap(patches, g.value(True, torch.bool))
    return [
        y.op("GatherElements", tap, axis=2).reshape(*out[0].shape) for y in (patches, places.expand(patches.sizes()))
    ]


def _max_pool(
    count: int, g: Graph, out: Any, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    shape = (out if isinstance(out, torch.Tensor) else out[0]).shape
    window = _Window(g, x.shape[-count:], shape[-count:], kernel, stride or kernel, padding, dilation)
    image = x.widened().unsqueeze(*range(count + 2 - x.rank))
    least = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    patches, inside = window.patches(image, least), window.places < math.prod(window.sizes)
    tap = _best_tap(patches, inside)
    indices = window.places.expand(patches.sizes()).op("GatherElements", tap, axis=2).reshape(*shape)
    if ceil or max(window.dilation) > 1 or not x.dtype.is_floating_point:
        return [patches.op("GatherElements", tap, axis=2).reshape(*shape), indices]
    # ONNX Runtime's MaxPool skips a NaN, and never gives -inf.
    settings = {"kernel_shape": window.kernel, "pads": [*window.padding] * 2, "strides": window.stride}
    kinds = g.where(image.isnan(), 2, (image > -math.inf).to(torch.float32)).op("MaxPool", **settings)
    values = g.where(
        kinds.eq(1), image.op("MaxPool", **settings), g.where(kinds.eq(2), math.nan, -math.inf, image.dtype)
    )
    return [values.squeeze(*range(count + 2 - x.rank)), indices]


def _max_pool_backward(count: int, g: Graph, out: Any, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    def flat(y: Tensor) -> Tensor:
        return y.reshape(y.sizes(0, -count), math.prod(y.shape[-count:]))

    zeros = g.full([flat(x).sizes()], 0, grad.widened().dtype)
    return zeros.op("ScatterElements", flat(settings[-1]), flat(grad.widened()), axis=-1, reduction="add").reshape(
        x.sizes()
    )


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    rule(f"max_pool{_count}d_with_indices_backward adaptive_max_pool{_count}d_backward")(
        functools.partial(_max_pool_backward, _count)
    )


def _sliding(g: Graph, sizes: Sequence[Any], kernel: Any, dilation: Any, padding: Any, stride: Any) -> _Window:
    window = _Window(g, sizes, [], kernel, stride, padding, dilation)
    settings = zip(sizes, window.kernel, window.dilation, window.padding, window.stride, strict=True)
    window.counts = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, pad, step in settings]
    return window


@rule("im2col")
def _unfold(g: Graph, out: Any, x: Tensor, *settings: Any) -> Tensor:
    return _sliding(g, x.shape[-2:], *settings).patches(x.unsqueeze(*range(4 - x.rank))).reshape(*out.shape)


@rule("col2im")
def _fold(g: Graph, out: Any, x: Tensor, sizes: Sequence[Any], *settings: Any) -> Tensor:
    window = _sliding(g, sizes, *settings)
    patches = x.reshape(x.shape[0] if x.rank == 3 else 1, out.shape[-3], math.prod(window.kernel), x.shape[-1])
    return window.folded(patches).reshape(*out.shape)
