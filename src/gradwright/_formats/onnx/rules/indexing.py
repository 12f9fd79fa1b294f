"""Reading and writing elements by index.

Every write is one ScatterElements on the flattened tensor. ONNX Runtime runs that in order, as eager does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...._torch_private.tracing import is_certain
from ..graph import Graph, Tensor
from .arithmetic import common_dtype
from .shapes import diagonal_of, sliced, strided_places, windows_of
from .table import decomposition, rule

_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


def places_in(x: Tensor) -> Tensor:
    """The position of each element in the flattened tensor."""
    return replace(x.graph.arange(x.numel()).reshape(x.sizes()), fake=x.fake)


def put(x: Tensor, places: Tensor, values: Any, reduction: str = "none") -> Tensor:
    g, flat = x.graph, x.widened().flatten()
    spread = g.value(values, x.dtype).widened().expand(places.sizes()).flatten()
    result = flat.op("ScatterElements", places.flatten(), spread, reduction=reduction)
    if reduction in ("max", "min") and x.dtype.is_floating_point:
        nans = g.where(flat.isnan(), flat, 0).op(
            "ScatterElements", places.flatten(), g.where(spread.isnan(), spread, 0), reduction="add"
        )
        result = result + nans
    return result.reshape(x.sizes()).to(x.dtype)


def written_through(shared: Sequence[Tensor], target: Tensor) -> list[Tensor]:
    """The tensors of one piece of memory, with its owner first, after `target` has been written to it."""
    g, owner = target.graph, shared[0]

    def places(x: Tensor) -> Tensor:
        return strided_places(g, x.shape, x.fake.stride(), x.fake.storage_offset())

    memory = g.full([owner.fake.untyped_storage().nbytes() // owner.dtype.itemsize], 0, owner.dtype)
    memory = put(put(memory, places(owner), owner), places(target), target)
    return [replace(memory.take(places(x)), fake=x.fake) for x in shared]


def _nonzero(x: Tensor) -> Tensor:
    """One row for each dimension."""
    return x.to(torch.bool).op("NonZero", dtype=torch.int64)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    g, rank, dim, chosen, depth = x.graph, x.rank, 0, {}, 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            chosen.update({dim + row: _nonzero(index).take(row) for row in range(index.rank)})
            dim, depth = dim + index.rank, max(depth, 1)
            continue
        if index is not None:
            chosen[dim], depth = index.to(torch.int64), max(depth, index.rank)
        dim += 1
    dims = list(chosen)
    if len(dims) == 1:
        return x.take(chosen[dims[0]], dims[0])
    common = functools.reduce(lambda a, b: a + b, chosen.values()).sizes()
    rows = [g.arange(x.size(dim)).take(index).expand(common) for dim, index in chosen.items()]
    front = x.permute([*dims, *(dim for dim in range(rank) if dim not in dims)])
    flat, count = rows[0], x.size(dims[0])
    for dim, row in zip(dims[1:], rows[1:], strict=True):
        flat, count = flat * x.size(dim) + row, count * x.size(dim)
    result = front.reshape(count, front.sizes(len(dims))).take(flat)
    if dims != list(range(dims[0], dims[0] + len(dims))):
        return result
    before = range(depth, depth + dims[0])
    return result.permute([*before, *range(depth), *range(depth + dims[0], depth + rank - len(dims))])


def _at_least_vector(x: Tensor) -> Tensor:
    return x if x.rank else x.unsqueeze(0)


def _gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _at_least_vector(x).op("GatherElements", _at_least_vector(index).to(torch.int64), axis=x.axis(dim))


def _selected(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.take(index.flatten(), x.axis(dim)) if x.rank else x


rule("index _unsafe_index")(lambda g, out, x, indices: _indexed(x, indices))
rule("index_select")(lambda g, out, x, dim, index: _selected(x, dim, index))
rule("gather")(lambda g, out, x, dim, index, _: _gathered(x, dim, index).reshape(index.sizes()))
rule("embedding")(lambda g, out, weight, index, *_: weight.take(index))
rule("take")(lambda g, out, x, index: x.flatten().take(index))
rule("nonzero")(lambda g, out, x: _nonzero(x).permute([1, 0]).slice(1, 0, x.rank))
rule("one_hot")(lambda g, out, x, _: g.arange(out.shape[-1]).take(x).unsqueeze(x.rank).eq(g.arange(out.shape[-1])))
rule("index_fill")(lambda g, out, x, dim, index, value: put(x, _selected(places_in(x), dim, index), value))
rule("index_copy")(lambda g, out, x, dim, index, source: put(x, _selected(places_in(x), dim, index), source))


def _embedded(pick: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operator that replaces the elements which another one picks. Eager doesn't broadcast its source."""

    def replaced(g: Graph, out: Any, x: Tensor, source: Tensor, *args: Any) -> Tensor:
        places = pick(places_in(x), *args)
        g.require(places.sizes().eq(source.sizes()).all(), "a source doesn't have the shape of the part it replaces")
        return put(x, places, source)

    return replaced


def _transposed(pick: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The backward of an operator that picks elements."""

    def backward(g: Graph, out: Any, grad: Tensor, sizes: Sequence[Any], *args: Any) -> Tensor:
        zeros = replace(g.full(sizes, 0, grad.dtype), fake=out)
        return put(zeros, pick(places_in(zeros), *args), grad, "add")

    return backward


_PICKS: dict[str, Callable[..., Tensor]] = {
    "select": lambda x, *at: x.take(at[1], x.axis(at[0])),
    "slice": lambda x, *cut: sliced(x.graph, None, x, *cut),
    "diagonal": lambda x, *at: diagonal_of(x, x.rank, *at),
}
for _name, _pick in _PICKS.items():
    rule(f"{_name}_scatter")(_embedded(_pick))
    rule(f"{_name}_backward")(_transposed(_pick))
rule("unfold_backward")(_transposed(lambda x, *window: windows_of(x, x.rank, *window)))


@rule("index_put _unsafe_index_put")
def _index_put(g: Graph, out: Any, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Tensor:
    places = _indexed(places_in(x), indices)
    if not is_certain(values.fake.numel() == 1):
        wanted = g.ints([*[1] * values.rank, places.sizes()]).slice(0, -values.rank)
        g.require(
            (values.sizes().eq(wanted) | values.sizes().eq(1)).all(),
            "index_put: the values can't be broadcast to their places",
        )
    return put(x, places, values, "add" if accumulate else "none")


@rule("put")
def _put(g: Graph, out: Any, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return put(x, index.flatten(), source.flatten(), "add" if accumulate else "none")


@rule("index_add")
def _index_add(g: Graph, out: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    return put(x, _selected(places_in(x), dim, index), source.widened() * alpha, "add")


def _scattered(x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Any]:
    """The places and the values of a scatter, whose source may be larger than its index."""
    if isinstance(source, Tensor) and source.rank and index.rank:
        source = source.op("Slice", x.graph.ints([0] * index.rank), index.sizes())
    return _gathered(places_in(x), dim, index), source


@rule("scatter")
def _scatter(g: Graph, out: Any, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "") -> Tensor:
    return put(x, *_scattered(x, dim, index, source), _REDUCTIONS.get(reduce, "none"))


rule("scatter_add")(lambda g, out, x, dim, index, source: _scatter(g, out, x, dim, index, source, "add"))


def _reduce_into(x: Tensor, places: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    g, start = x.graph, x
    if not include_self:
        # Any of the values will do as the start of a maximum.
        start = put(x, places, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    result = put(start, places, source, _REDUCTIONS[reduce]).widened()
    if reduce != "mean":
        return result
    counts = put(g.full([x.sizes()], int(include_self), result.dtype), places, 1, "add").maximum(1)
    return result / counts if x.dtype.is_floating_point else (result - result.op("Mod", counts)) / counts


rule("scatter_reduce")(
    lambda g, out, x, dim, index, source, *how: _reduce_into(x, *_scattered(x, dim, index, source), *how)
)
rule("index_reduce")(
    lambda g, out, x, dim, index, source, *how: _reduce_into(x, _selected(places_in(x), dim, index), source, *how)
)


@rule("masked_select")
def _masked_select(g: Graph, out: Any, x: Tensor, mask: Tensor) -> Tensor:
    return x.expand(mask.sizes()).flatten().take(_nonzero(mask.expand(x.sizes()).flatten()).take(0))


@rule("masked_scatter")
def _masked_scatter(g: Graph, out: Any, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = _nonzero(mask.expand(x.sizes()).flatten()).take(0)
    return put(x.expand(mask.sizes()), places, source.flatten().take(g.arange(places.numel())))


@rule("embedding_dense_backward")
def _embedding_backward(
    g: Graph, out: Any, grad: Tensor, index: Tensor, rows: Any, padding: Any, by_count: bool
) -> Tensor:
    zeros, grad = g.full(out.shape, 0, grad.dtype), grad.widened()
    if by_count:
        grad = grad / put(g.full([rows], 0, grad.dtype), index, 1, "add").take(index).unsqueeze(index.rank)
    return put(zeros, places_in(zeros).take(index), g.where(index.eq(padding).unsqueeze(index.rank), 0, grad), "add")


@rule("bincount")
def _bincount(g: Graph, out: Any, x: Tensor, weights: Tensor | None, least: Any) -> Tensor:
    size = g.ints([x.to(torch.int64) + 1, least]).reduce("Max")
    return put(g.full([size], 0, out.dtype), x.to(torch.int64), 1 if weights is None else weights, "add")


@rule("repeat_interleave.Tensor")
def _repeat_interleave(g: Graph, out: Any, counts: Tensor, *_: Any) -> Tensor:
    """Each position counts the runs that have ended before it."""
    zero = g.value(0, torch.int64)
    ends = counts.to(torch.int64).op("CumSum", zero)
    total = g.ints([0, ends]).take(-1)
    return put(g.full([total + 1], 0, torch.int64), ends, 1, "add").op("CumSum", zero).slice(0, 0, total)


@rule("searchsorted")
def _search(
    g: Graph, out: Any, edges: Tensor, x: Any, _: bool, right: bool, side: Any = None, order: Any = None
) -> Tensor:
    """By bisection."""
    dtype, last, count = common_dtype(edges, x), edges.rank - 1, edges.size(-1)
    x = g.value(x, dtype).widened()
    sequence = (edges if order is None else edges.op("GatherElements", order, axis=last)).to(dtype).widened()

    def step(_: Tensor, low: Tensor, high: Tensor) -> list[Tensor]:
        middle = ((low + high) / 2).minimum(count - 1)
        edge = sequence.op("GatherElements", middle, axis=last) if last else sequence.take(middle)
        above = ~(edge > x if right or side == "right" else edge >= x)
        low, high = g.where(above & (low < high), middle + 1, low), g.where(above, high, middle)
        return [(low < high).any(), low, high]

    return g.loop(None, [g.full([x.sizes()], n, torch.int64) for n in (0, count)], step, count > 0)[0]


rule("bucketize")(lambda g, out, x, edges, narrow, right: _search(g, out, edges, x, narrow, right))


@decomposition("diag_embed")
def _diag_embed(x: torch.Tensor, offset: int, first: int, second: int) -> torch.Tensor:
    size = x.shape[-1] + abs(offset)
    square = x.new_zeros(*x.shape[:-1], size, size).diagonal_scatter(x, offset, -2, -1)
    return square.movedim((-2, -1), (first, second))


@decomposition("max_unpool2d max_unpool3d")
def _unpool(x: torch.Tensor, indices: torch.Tensor, sizes: Sequence[int], *_: Any) -> torch.Tensor:
    first = -len(sizes)
    flat = x.new_zeros(*x.shape[:first], math.prod(sizes))
    return flat.scatter(-1, indices.flatten(first), x.flatten(first)).reshape(*x.shape[:first], *sizes)


@decomposition("_unsafe_masked_index")
def _masked_index(x: torch.Tensor, mask: torch.Tensor, indices: Sequence[Any], fill: Any) -> Any:
    """PyTorch's own takes a negative index for 0."""
    inside = [None if i is None else i.clamp(-size, size - 1) for i, size in zip(indices, x.shape, strict=False)]
    return torch.ops.aten.index(x, inside).masked_fill(~mask, fill)
