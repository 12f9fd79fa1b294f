"""Reductions, scans and sorting. ONNX leaves open what a NaN does in a maximum, so these spell it out."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..graph import Graph, Tensor, wide
from .bits import split
from .special import exp, log, logaddexp
from .table import decomposition, rule


def axes(x: Tensor, dims: Any) -> list[int]:
    """As in ATen, no dimensions stand for all."""
    chosen = [dims] if isinstance(dims, int) else dims if isinstance(dims, list) and dims else range(x.rank)
    return sorted(map(x.axis, chosen)) if x.rank else []


def count_of(x: Tensor, dims: Sequence[int]) -> Tensor:
    return (
        math.prod((x.size(dim) for dim in dims[1:]), start=x.size(dims[0])) if dims else x.graph.value(1, torch.int64)
    )


def _along(x: Tensor, dim: int) -> Tensor:
    return x.graph.value(dim, torch.int64)


def _led_by(number: int, x: Tensor, dim: int) -> Tensor:
    return x.graph.concat([x.graph.full([x.sizes(0, dim), 1, x.sizes(dim + 1)], number, x.dtype), x], dim)


def total(x: Tensor, dims: Sequence[int], keep: bool = False) -> Tensor:
    if x.dtype.is_floating_point:
        return x.reduce("Sum", dims, keep)
    # ONNX Runtime's ReduceSum may round or saturate an integer, and its CumSum does neither.
    for dim in dims:
        x = _led_by(0, x, dim).op("CumSum", _along(x, dim)).slice(dim, -1)
    return x if keep else x.squeeze(*dims)


@rule("sum")
def _sum(g: Graph, out: Any, x: Tensor, dims: Any = None, keep: bool = False, *_: Any) -> Tensor:
    return total(x.to(out.dtype).widened(), axes(x, dims), keep)


@rule("mean")
def _mean(g: Graph, out: Any, x: Tensor, dims: Any = None, keep: bool = False, *_: Any) -> Tensor:
    return _sum(g, out, x, dims, keep) / count_of(x, axes(x, dims))


@rule("prod")
def _prod(g: Graph, out: Any, x: Tensor, dims: Any = None, keep: bool = False, *_: Any) -> Tensor:
    dims, x = axes(x, dims), x.to(out.dtype).widened()
    if x.dtype.is_floating_point:
        return x.reduce("Prod", dims, keep)
    # ONNX Runtime's ReduceProd takes integers through a double.
    for dim in dims:
        x = _scan([_led_by(1, x, dim)], dim, lambda a, b: [a * b])[0].slice(dim, -1)
    return x if keep else x.squeeze(*dims)


def _any(g: Graph, out: Any, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    return x.any([] if dims == [] else axes(x, dims), keep)


rule("any _is_any_true")(_any)
rule("all _is_all_true")(
    lambda g, out, x, dims=None, keep=False: ~(~x.to(torch.bool)).any([] if dims == [] else axes(x, dims), keep)
)


def position_of(name: str, x: Tensor, dim: int) -> Tensor:
    """Of the first extreme along `dim`, which is kept. A NaN beats any number."""
    first = x.op(f"Arg{name}", dtype=torch.int64, axis=dim)
    if not x.dtype.is_floating_point:
        return first
    nans = x.isnan()
    return x.graph.where(nans.any([dim], True), nans.to(torch.uint8).op("ArgMax", dtype=torch.int64, axis=dim), first)


def extreme(name: str, x: Tensor, dims: Sequence[int], keep: bool) -> Tensor:
    if x.dtype.is_floating_point:
        return x.graph.where(x.isnan().any(dims, keep), math.nan, x.reduce(name, dims, keep))
    for dim in dims:
        x = x.op("GatherElements", position_of(name, x, dim), axis=dim)
    return x if keep else x.squeeze(*dims)


def _extreme(name: str, g: Graph, out: Any, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    return extreme(name, x.widened(), axes(x, dims), keep)


def _extreme_at(name: str, g: Graph, out: Any, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    if not x.rank:
        return [x, g.value(0, torch.int64)]
    dim = x.axis(dim)
    index = position_of(name, x.widened(), dim)
    return [y if keep else y.squeeze(dim) for y in (x.op("GatherElements", index, axis=dim), index)]


def _position(name: str, g: Graph, out: Any, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    if dim is None:
        return position_of(name, x.widened().flatten(), 0).reshape(*out.shape)
    return _extreme_at(name, g, out, x, dim, keep)[1]


for _name in ("Max", "Min"):
    rule(f"a{_name.lower()} {_name.lower()}.")(functools.partial(_extreme, _name))
    rule(f"{_name.lower()}.dim")(functools.partial(_extreme_at, _name))
    rule(f"arg{_name.lower()}")(functools.partial(_position, _name))


def _moments(root: bool, g: Graph, out: Any, x: Tensor, dims: Any, correction: Any, keep: bool) -> list[Tensor]:
    """The variance or its `root`, and the mean. Eager has float64 for those of a float32."""
    dims, x = axes(x, dims), x.widened()
    count = count_of(x, dims).to(x.dtype)
    mean = total(x / count, dims, True) * (count / count)
    # What the rounding of that sum has left over.
    rest = total((x - mean) / count, dims, True)
    mean = g.where(rest.isfinite(), mean + rest, mean)
    # In units of the mean deviation, no square overflows or underflows.
    unit = total(abs(x - mean) / count, dims, True)
    unit = g.where((unit > 0) & unit.isfinite(), unit, 1)
    deviations = (x - mean) / unit
    deviations -= total(deviations, dims, True) / count
    freedom = (count - (1 if correction is None else correction)).maximum(0)
    spread = total(deviations * deviations, dims, True) / g.where(count.eq(0), 0, freedom)
    spread = spread.op("Sqrt") * unit if root else spread * unit * unit
    # Eager updates a running mean, which the element after an infinite one turns into NaN.
    last = functools.reduce(lambda y, dim: y.slice(dim, -1), dims, x)
    infinite = [total(y.isinf().to(x.dtype), dims, True) for y in (x, last)]
    mean = g.where(infinite[0] > infinite[1], math.nan, mean)
    return [y if keep else y.squeeze(*dims) for y in (spread, mean)]


rule("var.correction var_mean.correction")(functools.partial(_moments, False))
rule("std.correction std_mean.correction")(functools.partial(_moments, True))


@rule("linalg_vector_norm")
def _norm(g: Graph, out: Any, x: Tensor, order: float, dims: Any, keep: bool, _: Any) -> Tensor:
    dims, x = axes(x, dims), abs(x.to(wide(out.dtype)))
    if math.isinf(order):
        return extreme("Max" if order > 0 else "Min", x, dims, keep)
    if order in (0, 1):
        return total(x if order else (~x.eq(0)).to(x.dtype), dims, keep)
    return total(x * x, dims, keep).op("Sqrt") if order == 2 else total(x**order, dims, keep) ** (1 / order)


@rule("logsumexp")
def _logsumexp(g: Graph, out: Any, x: Tensor, dims: Any, keep: bool) -> Tensor:
    dims, x = axes(x, dims), x.to(wide(out.dtype))
    peak = x.reduce("Max", dims, True)
    peak = g.where(peak.isinf(), 0, peak)
    result = log(total(exp(x - peak), dims, True)) + peak
    return result if keep else result.squeeze(*dims)


def _softmax(logarithm: bool, g: Graph, out: Any, x: Tensor, dim: int, *_: Any) -> Tensor:
    dims, x = axes(x, dim), x.to(out.dtype).widened()
    if dims and x.dtype is torch.float32:
        return x.op("LogSoftmax" if logarithm else "Softmax", axis=dims[0])
    # For float64, ONNX Runtime's LogSoftmax differs from eager on rows that aren't finite.
    shifted = x - x.reduce("Max", dims, True)
    scale = total(exp(shifted), dims, True)
    return shifted - log(scale) if logarithm else exp(shifted) / scale


rule("_softmax softmax.int")(functools.partial(_softmax, False))
rule("_log_softmax log_softmax.int")(functools.partial(_softmax, True))


def _accumulated(x: Tensor, out: Any) -> Tensor:
    """ATen's scans keep their running value in 64 bits. For floats, each rule makes up for that in its own way."""
    return x.to(out.dtype).to(wide(out.dtype) if out.dtype.is_floating_point else torch.int64)


@rule("cumsum")
def _cumsum(g: Graph, out: Any, x: Tensor, dim: int, _: Any) -> Tensor:
    if not x.rank:
        return x
    dim, x = x.axis(dim), _accumulated(x, out)
    sums = x.op("CumSum", _along(x, dim))
    if x.dtype is not torch.float32:
        return sums
    # A second sum adds up what each step of the first has rounded away.
    before = _led_by(0, sums, dim).slice(dim, 0, -1)
    step = sums - before
    better = sums + ((before - (sums - step)) + (x - step)).op("CumSum", _along(x, dim))
    return g.where(better.isnan(), sums, better)


def _scan(values: Sequence[Tensor], dim: int, combine: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """Each step doubles the span. `combine` gets the earlier values, and then the later ones."""
    g, size = values[0].graph, values[0].size(dim)

    def step(_: Tensor, span: Tensor, *current: Tensor) -> list[Tensor]:
        new = combine(*(x.slice(dim, 0, size - span) for x in current), *(x.slice(dim, span) for x in current))
        joined = [g.concat([x.slice(dim, 0, span), y], dim) for x, y in zip(current, new, strict=True)]
        return [span * 2 < size, span * 2, *joined]

    return g.loop(None, [g.value(1, torch.int64), *values], step, size > 1)[1:]


@rule("cumprod")
def _cumprod(g: Graph, out: Any, x: Tensor, dim: int, _: Any) -> Tensor:
    if not x.rank:
        return x
    x = _accumulated(x, out)
    if x.dtype is not torch.float32:
        return _scan([x], dim, lambda a, b: [a * b])[0]

    # With the exponents apart, the product of a stretch doesn't overflow where the whole product wouldn't.
    def combine(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        is_small = abs(a * b) < 0.5
        return [g.where(is_small, a * b * 2, a * b), i + j - is_small]

    fraction, exponent = _scan(split(x), dim, combine)
    half = (exponent.maximum(-200).minimum(200) / 2).op("Floor")
    return fraction * 2**half * 2 ** (exponent.maximum(-200).minimum(200) - half)


rule("logcumsumexp")(
    lambda g, out, x, dim: _scan([_accumulated(x, out)], dim, lambda a, b: [logaddexp(a, b)]) if x.rank else x
)


def _running(largest: bool, g: Graph, out: Any, x: Tensor, dim: int) -> list[Tensor]:
    def combine(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        later = (b >= a if largest else b <= a) | ~b.eq(b)
        return [g.where(later, b, a), g.where(later, j, i)]

    if not x.rank:
        return [x, g.value(0, torch.int64)]
    steps = g.arange(x.size(dim)).unsqueeze(*range(1, x.rank - x.axis(dim))).expand(x.sizes())
    return _scan([x.widened(), steps], dim, combine)


rule("cummax")(functools.partial(_running, True))
rule("cummin")(functools.partial(_running, False))


def _partition(first: Tensor, dim: int, rank: int) -> Tensor:
    """The indices along `dim`, with those where `first` holds before the others."""
    g, counts = first.graph, first.to(torch.int64).op("CumSum", _along(first, dim))
    steps = g.arange(first.size(dim)).unsqueeze(*range(1, rank - dim)).expand(first.sizes())
    places = g.where(first, counts - 1, counts.slice(dim, -1) + steps - counts)
    return steps.op("ScatterElements", places, steps, axis=dim)


@rule("topk")
def _topk(g: Graph, out: Any, x: Tensor, count: Any, dim: int, largest: bool, *_: Any) -> list[Tensor]:
    if not x.rank:
        return [x, g.value(0, torch.int64)]
    keys, dim = x.widened(), x.axis(dim)
    order = None
    if x.dtype.is_floating_point:
        # A NaN sorts after infinity. It gets the same key, and a place that breaks the tie in that way.
        order = _partition(keys.isnan() if largest else ~keys.isnan(), dim, x.rank)
        keys = g.where(keys.isnan(), math.inf, keys).op("GatherElements", order, axis=dim)
    # ONNX leaves open what TopK does with an empty tensor, so that gets stand-in elements.
    safe = x.sizes().maximum(1)
    keys = g.concat([keys.flatten(), g.full([safe.reduce("Prod") - x.numel()], 0, keys.dtype)], 0).reshape(safe)
    index = g.node("TopK", [keys, g.ints([count])], [keys.dtype, torch.int64], axis=dim, largest=int(largest))[1]
    index = index.op("Slice", g.ints([0] * x.rank), x.sizes())
    index = index if order is None else order.op("GatherElements", index, axis=dim)
    return [x.op("GatherElements", index, axis=dim), index]


@rule("sort")
def _sort(g: Graph, out: Any, x: Tensor, *args: Any) -> list[Tensor]:
    dim, descending = args[-2:]
    return _topk(g, out, x, x.size(dim) if x.rank else 1, dim, descending)


@decomposition("kthvalue")
def _kthvalue(x: torch.Tensor, k: int, dim: int, keep: bool) -> list[torch.Tensor]:
    picked = [y.select(dim, k - 1) for y in x.sort(dim)]
    return [y.unsqueeze(dim) for y in picked] if keep else picked


@rule("median.dim")
def _median(g: Graph, out: Any, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    values, order = _sort(g, out, x, dim, False)
    if not x.rank:
        return [values, order]
    dim = x.axis(dim)
    index = order.take(g.ints([(x.size(dim) - 1) / 2]), dim)
    if x.dtype.is_floating_point:
        index = g.where(x.isnan().any([dim], True), position_of("Max", x.widened(), dim), index)
    return [y if keep else y.squeeze(dim) for y in (x.op("GatherElements", index, axis=dim), index)]


@rule("median.")
def _median_of_all(g: Graph, out: Any, x: Tensor) -> Tensor:
    """That of no elements is NaN."""
    stand_in = g.full([x.numel().eq(0)], math.nan, x.dtype)
    return _median(g, out, replace(g.concat([x.flatten(), stand_in], 0), fake=x.fake.flatten()), 0, False)[0]


@rule("_unique _unique2")
def _unique(g: Graph, out: Any, x: Tensor, *_: Any) -> list[Tensor]:
    """The values, each element's place among them, and their counts. No NaN equals another."""
    flat = replace(x.widened().flatten(), fake=x.fake.flatten())
    ordered, order = _sort(g, out, flat, 0, False)
    steps = g.arange(x.numel())
    is_first = steps.eq(0) | ~ordered.eq(ordered.take(steps - 1))
    starts = is_first.op("NonZero", dtype=torch.int64).take(0)
    ranks = is_first.to(torch.int64).op("CumSum", _along(x, 0)) - 1
    counts = g.ints([starts, x.numel()]).slice(0, 1) - starts
    results = [ordered.take(starts), steps.op("ScatterElements", order, ranks).reshape(x.sizes()), counts]
    return results[: len(out)]
