"""Making tensors, and moving their elements about."""

from collections.abc import Sequence
from typing import Any

import torch

from ...._torch_private.tracing import is_certain
from ..graph import END, Graph, Lacking, Tensor, wide
from .pairs import Pair
from .table import rule

# A graph has no memory, no devices and no autograd, so a change of dtype is all that is left of these.
rule("alias clone contiguous detach lift_fresh lift_fresh_copy to _to_copy type_as resolve_conj resolve_neg")(
    lambda g, out, x, *_: x
)
rule("prims::convert_element_type prims::view_of _conj alias_copy detach_copy")(lambda g, out, x, *_: x)
rule("view reshape _unsafe_view view_copy _reshape_alias")(lambda g, out, x, sizes, *_: x.reshape(*sizes))
rule("view_as reshape_as")(lambda g, out, x, other: x.reshape(other.sizes()))
rule("flatten unflatten")(lambda g, out, x, *_: x.reshape(*out.shape))
rule("expand_as")(lambda g, out, x, other: x.expand(other.sizes()))
rule("copy")(lambda g, out, x, source, *_: source.to(out.dtype).expand(x.sizes()))
rule("unsqueeze")(lambda g, out, x, dim: x.unsqueeze(dim % out.dim()))
rule("permute")(lambda g, out, x, dims: x.permute(map(x.axis, dims)))
rule("t")(lambda g, out, x: x.permute(reversed(range(x.rank))))
rule("select")(lambda g, out, x, dim, index: x.take(index, x.axis(dim)))
rule("stack")(lambda g, out, xs, dim: g.concat([x.to(out.dtype).unsqueeze(dim % out.dim()) for x in xs], dim))
rule("unbind")(lambda g, out, x, dim: [x.take(index, x.axis(dim)) for index in range(len(out))])
rule("scalar_tensor")(lambda g, out, number, *_: g.value(number, out.dtype))
rule("zeros empty empty_strided empty_permuted new_zeros new_empty new_empty_strided _efficientzerotensor")(
    lambda g, out, *_: g.full(out.shape, 0, out.dtype)
)
rule("ones new_ones")(lambda g, out, *_: g.full(out.shape, 1, out.dtype))
rule("full")(lambda g, out, sizes, number, *_: g.full(sizes, number, out.dtype))
rule("new_full")(lambda g, out, x, sizes, number, *_: g.full(sizes, number, out.dtype))
rule("zeros_like empty_like zero")(lambda g, out, x, *_: g.full([x.sizes()], 0, out.dtype))
rule("ones_like")(lambda g, out, x, *_: g.full([x.sizes()], 1, out.dtype))
rule("full_like fill")(lambda g, out, x, number, *_: g.full([x.sizes()], number, out.dtype))
rule("eye")(lambda g, out, *_: g.arange(out.shape[0]).unsqueeze(1).eq(g.arange(out.shape[1])))
rule("arange")(lambda g, out, *_: g.arange(out.shape[0]))


@rule("arange.start arange.start_step")
def _arange(g: Graph, out: Any, start: Any, end: Any, step: Any, *_: Any) -> Tensor:
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64
    step = step if isinstance(step, int | float | torch.SymInt | torch.SymFloat) else 1
    steps = g.arange(out.shape[0])
    if isinstance(start, int | torch.SymInt) and isinstance(step, int | torch.SymInt):
        dtype = torch.int64
    if dtype is torch.int64 or out.dtype is torch.float64:
        return g.value(start, dtype) + steps.to(dtype) * g.value(step, dtype)
    # Eager computes in float64.
    first, stride = (Pair(*g.floats.in_two_parts(g.value(number, torch.float64))) for number in (start, step))
    return (first - stride * Pair((-steps).to(torch.float32), g.value(0, torch.float32))).high


@rule("expand broadcast_to")
def _expand(g: Graph, out: Any, x: Tensor, sizes: Sequence[Any], *_: Any) -> Tensor:
    return x.expand(*(1 if isinstance(size, int) and size == -1 else size for size in sizes))


@rule("prims::broadcast_in_dim")
def _broadcast(g: Graph, out: Any, x: Tensor, sizes: Sequence[Any], dims: Sequence[int]) -> Tensor:
    return x.unsqueeze(*(dim for dim in range(len(sizes)) if dim not in dims)).expand(*sizes)


@rule("squeeze")
def _squeeze(g: Graph, out: Any, x: Tensor, dims: Any = None) -> Tensor:
    chosen = range(x.rank) if dims is None else dims if isinstance(dims, list) else [dims]
    ones = [x.axis(dim) for dim in chosen if x.rank and is_certain(x.shape[dim] == 1)]
    return x.squeeze(*sorted(ones)) if x.rank - len(ones) == out.dim() else x.reshape(*out.shape)


def swapped(rank: int, first: int, second: int) -> list[int]:
    order = list(range(rank))
    if rank:
        order[first], order[second] = order[second], order[first]
    return order


rule("transpose")(lambda g, out, x, first, second: x.permute(swapped(x.rank, first, second)))


@rule("slice")
def sliced(g: Graph, out: Any, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    return x.slice(dim, 0 if start is None else start, END if end is None else end, step)


@rule("split.Tensor unsafe_split.Tensor split_with_sizes unsafe_split_with_sizes chunk")
def _split(g: Graph, out: Any, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    parts, start = [], 0
    for part in out:
        parts.append(x.slice(dim, start, start + part.shape[dim]))
        start = start + part.shape[dim]
    return parts


@rule("cat")
def _cat(g: Graph, out: Any, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # An empty vector may stand among tensors of any rank.
    return g.concat([x.to(out.dtype) for x in tensors if x.rank == out.dim()], dim)


@rule("flip")
def _flip(g: Graph, out: Any, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = x.take(x.size(dim) - 1 - g.arange(x.size(dim)), dim)
    return x


@rule("roll")
def _roll(g: Graph, out: Any, x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    result = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = result.size(dim)
        result = result.take((g.arange(size) - shift).op("Mod", size.maximum(1)), dim)
    return result if dims else result.reshape(x.sizes())


@rule("repeat")
def _repeat(g: Graph, out: Any, x: Tensor, counts: Sequence[Any]) -> Tensor:
    x = x.widened() if x.dtype.is_floating_point else x
    return x.unsqueeze(*range(len(counts) - x.rank)).op("Tile", g.ints(counts)) if counts else x


def padded(x: Tensor, rank: int, widths: Sequence[tuple[Any, Any]], value: Any = 0) -> Tensor:
    """`widths` are for the last dimensions, in their order. Negative ones cut."""
    g = x.graph
    if all(isinstance(width, int) and not width for pair in widths for width in pair):
        return x
    for dim, pair in enumerate(widths, rank - len(widths)):
        # Unlike Pad, Concat has a kernel for every dtype in ONNX Runtime.
        sides = [g.value(width, torch.int64) for width in pair]
        fills = [g.full([x.sizes(0, dim), side.maximum(0), x.sizes(dim + 1)], value, x.dtype) for side in sides]
        size, x = x.size(dim), g.concat([fills[0], x, fills[1]], dim)
        if not all(is_certain(width >= 0) for width in pair if not isinstance(width, Tensor)) or any(
            isinstance(width, Tensor) for width in pair
        ):
            start = (-sides[0]).maximum(0)
            x = x.slice(dim, start, start + size + sides[0] + sides[1])
    return x


@rule("constant_pad_nd")
def _pad(g: Graph, out: Any, x: Tensor, widths: Sequence[Any], value: Any) -> Tensor:
    return padded(x, x.rank, list(zip(widths[::2], widths[1::2], strict=True))[::-1], value)


def _triangle(x: Tensor, diagonal: Any, upper: int) -> Tensor:
    return x.to(wide(x.dtype)).op("Trilu", x.graph.value(diagonal, torch.int64), upper=upper)


rule("triu")(lambda g, out, x, diagonal: _triangle(x, diagonal, 1))
rule("tril")(lambda g, out, x, diagonal: _triangle(x, diagonal, 0))


def diagonal_of(x: Tensor, rank: int, offset: int, first: int, second: int) -> Tensor:
    g, pair = x.graph, [first % rank, second % rank]
    x = x.permute([*(dim for dim in range(rank) if dim not in pair), *pair])
    rows, columns, row, column = x.size(-2), x.size(-1), max(-offset, 0), max(offset, 0)
    steps = g.arange((rows - row).minimum(columns - column))
    return x.reshape(x.sizes(0, -2), rows * columns).take((steps + row) * columns + steps + column, rank - 2)


rule("diagonal diagonal_copy")(lambda g, out, x, offset, first, second: diagonal_of(x, x.rank, offset, first, second))


def windows_of(x: Tensor, rank: int, dim: int, size: Any, step: Any) -> Tensor:
    g, dim = x.graph, dim % rank
    starts = g.arange((x.size(dim) - size) / step + 1) * step
    return x.take(starts.unsqueeze(1) + g.arange(size), dim).permute(
        [*(d for d in range(rank + 1) if d != dim + 1), dim + 1]
    )


rule("unfold unfold_copy")(lambda g, out, x, dim, size, step: windows_of(x, x.rank, dim, size, step))


def strided_places(g: Graph, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    places = g.value(offset, torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        places = places.unsqueeze(-1) + g.arange(size) * stride
    return places


@rule("as_strided")
def _as_strided(g: Graph, out: Any, x: Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Tensor:
    if not x.fake.is_contiguous() or not is_certain(x.fake.storage_offset() == 0):
        raise Lacking("it reads the memory behind a view")
    return x.flatten().take(strided_places(g, sizes, strides, 0 if offset is None else offset))
