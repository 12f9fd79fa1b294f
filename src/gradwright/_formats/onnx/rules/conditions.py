"""Where eager's kernels raise, and ONNX would wrap an index, broadcast a tensor or make up a number.

Tracing has checked most sizes already. These are the ones that only the kernels check, and the values.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...._torch_private.tracing import is_certain
from ...._torch_private.zero_sizes import is_never_zero
from ..graph import Graph, Tensor
from .reductions import axes
from .table import condition


def _within(index: Tensor, low: Any, end: Any, message: str) -> None:
    index = index.to(torch.int64)
    index.graph.require(~((index < low) | (index >= end)).any(), message)


def _equal(g: Graph, sizes: Sequence[Any], others: Sequence[Any], message: str) -> None:
    for size, other in zip(sizes, others, strict=False):
        if not is_certain(size == other):
            g.require(g.value(size, torch.int64).eq(other), message)


def _filled(g: Graph, name: str, x: Tensor, dims: Sequence[int]) -> None:
    for dim in dims:
        if not is_never_zero(x.shape[dim]):
            g.require(x.size(dim) > 0, f"{name}: dimension {dim} must not be empty")


# Indices. Those of `x[index]`, `take`, `put` and `index_fill` may be negative in eager too, and have no entry.


def _index_along(g: Graph, name: str, x: Tensor, dim: int, index: Tensor, *_: Any) -> None:
    _within(index, 0, x.size(dim) if x.rank else 1, f"{name}: an index is out of range")


condition("index_select gather scatter scatter_add scatter_reduce")(_index_along)
condition("embedding embedding_renorm")(lambda g, name, weight, index, *_: _index_along(g, name, weight, 0, index))
condition("embedding_dense_backward")(
    lambda g, name, grad, index, rows, *_: _within(index, 0, rows, f"{name}: an index is out of range")
)


@condition("index_add index_copy index_reduce")
def _slices_by_index(g: Graph, name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any) -> None:
    _index_along(g, name, x, dim, index)
    wanted = [index.fake.numel() if number == x.axis(dim) else size for number, size in enumerate(x.shape)]
    _equal(g, source.shape, wanted, f"{name}: the source doesn't have the shape of the slices that it goes to")


@condition("one_hot")
def _classes(g: Graph, name: str, x: Tensor, count: Any) -> None:
    g.require(~(x < 0).any(), f"{name}: a class is negative")


@condition("nll_loss_forward nll_loss2d_forward")
def _targets(g: Graph, name: str, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any) -> None:
    if x.rank > 1:
        _equal(g, target.shape, [x.shape[0], *x.shape[2:]], f"{name}: the input and the target don't fit each other")
    target = target.to(torch.int64)
    _within(g.where(target.eq(ignored), 0, target), 0, x.size(min(x.rank - 1, 1)), f"{name}: a target is out of range")


@condition("searchsorted")
def _sorter(g: Graph, name: str, edges: Tensor, x: Any, narrow: bool, right: bool, side: Any, order: Any) -> None:
    if order is not None:
        _index_along(g, name, edges, -1, order)


@condition("linalg_lu_solve")
def _pivots(g: Graph, name: str, lu: Tensor, pivots: Tensor, *_: Any) -> None:
    _within(pivots, 1, lu.size(-1) + 1, f"{name}: a pivot is out of range")


# Other values.


@condition("bincount")
def _bins(g: Graph, name: str, x: Tensor, weights: Tensor | None, *_: Any) -> None:
    g.require(~(x.widened() < 0).any(), f"{name}: a value is negative")
    if weights is not None:
        _equal(g, weights.shape, x.shape, f"{name}: there must be a weight for each value")


@condition("repeat_interleave.Tensor")
def _repeats(g: Graph, name: str, counts: Tensor, size: Any) -> None:
    g.require(~(counts < 0).any(), f"{name}: a count is negative")
    if size is not None:
        g.require(counts.to(torch.int64).reduce("Sum").eq(size), f"{name}: the counts don't add up to output_size")


@condition("binary_cross_entropy")
def _probabilities(g: Graph, name: str, x: Tensor, target: Tensor, *_: Any) -> None:
    for what, y in (("input", x.widened()), ("target", target.widened())):
        g.require(((y >= 0) & (y <= 1)).all(), f"{name}: the {what} must lie between 0 and 1")


# Shapes that eager doesn't broadcast.


@condition("index _unsafe_index index_put _unsafe_index_put")
def _masks(g: Graph, name: str, x: Tensor, indices: Sequence[Tensor | None], *_: Any) -> None:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            _equal(g, index.shape, x.shape[dim:], f"{name}: a mask doesn't have the shape of the tensor")
            dim += index.rank
        else:
            dim += 1


@condition("put")
def _one_for_each(g: Graph, name: str, x: Tensor, index: Tensor, source: Tensor, *_: Any) -> None:
    _equal(g, [index.fake.numel()], [source.fake.numel()], f"{name}: there must be a value for each index")


@condition("addmv")
def _addend(g: Graph, name: str, x: Tensor, matrix: Tensor, *_: Any) -> None:
    g.require(x.numel().eq(1) | x.numel().eq(matrix.size(0)), f"{name}: the addend doesn't fit the product")


# Empty tensors.


@condition("amax amin aminmax max. min. max.dim min.dim argmax argmin median.dim kthvalue")
def _something_to_pick(g: Graph, name: str, x: Tensor, *args: Any) -> None:
    dims = args[1] if name == "kthvalue" else next(iter(args), None)
    _filled(g, name, x, axes(x, dims))


@condition("linalg_vector_norm")
def _norm_without_identity(g: Graph, name: str, x: Tensor, order: float, dims: Any, *_: Any) -> None:
    if order < 0 or order == math.inf:
        _filled(g, name, x, axes(x, dims))


@condition("gradwright_onnx::interpolate")
def _images(g: Graph, _: str, x: Tensor, sizes: Sequence[Any], *settings: Any) -> None:
    _filled(g, "interpolate", x, range(1, x.rank))
    if not all(map(is_never_zero, sizes)):
        g.require((g.ints(sizes) > 0).all(), "interpolate: a size of the result must not be 0")


@condition("narrow")
def _long_enough(g: Graph, name: str, x: Tensor, dim: int, start: Any, length: Any) -> None:
    if not isinstance(start, Tensor) and not is_never_zero(x.shape[dim]):
        g.require(x.size(dim) >= length, f"{name}: the dimension is shorter than the part")


@condition("convolution _convolution")
def _image_and_filter(g: Graph, name: str, x: Tensor, weight: Tensor, *_: Any) -> None:
    _filled(g, name, x, range(2, x.rank))
    _filled(g, name, weight, range(weight.rank))


_WINDOWED = "max_pool{0}d max_pool{0}d_with_indices avg_pool{0}d adaptive_max_pool{0}d _adaptive_avg_pool{0}d"
_PADDING = "reflection_pad{0}d replication_pad{0}d"
for _count in (1, 2, 3):
    condition(f"{_WINDOWED} {_PADDING}".format(_count))(
        lambda g, name, x, *_, count=_count: _filled(g, name, x, range(x.rank - count, x.rank))
    )
