"""The parts of a float, which ONNX can get at only by arithmetic. Every step is exact."""

import math
from typing import Any

import torch

from ..graph import Graph, Lacking, Tensor
from .arithmetic import is_negative, with_sign
from .special import exponents, log
from .table import rule

# The integer of the same width, and the bits of the exponent and of the fraction.
_LAYOUTS = {
    torch.float32: (torch.int32, 8, 23),
    torch.float16: (torch.int16, 5, 10),
    torch.bfloat16: (torch.int16, 8, 7),
}


def _exponent(x: Tensor) -> Tensor:
    """Of the largest power of two that is not above a positive `x`."""
    guess = (log(x) / math.log(2)).op("Round").minimum(exponents(x.dtype)[1])
    return guess - (x < 2**guess)


def split(x: Tensor) -> list[Tensor]:
    """As `frexp`, with the exponent as a float."""
    ordinary = (abs(x) > 0) & ~x.isinf()
    exponent = x.graph.where(ordinary, _exponent(abs(x)), 0)
    return [x / 2**exponent / 2, exponent + ordinary]


rule("frexp")(lambda g, out, x: split(x.widened()))


def _to_bits(x: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    g, bias, x = x.graph, 2 ** (exponent_bits - 1) - 1, x.widened()
    # No operator of ONNX shows the sign or the payload of a NaN.
    g.assume(~x.isnan().any(), "no NaN is viewed as an integer")
    exponent = _exponent(abs(x)).maximum(1 - bias)
    fraction = (abs(x) / 2**exponent * 2**fraction_bits).to(torch.int64)
    finite = (exponent.to(torch.int64) + (bias - 1)) * 2**fraction_bits + fraction
    infinity = (2 * bias + 1) * 2**fraction_bits
    size = g.where(x.isinf(), infinity, finite)
    return g.where(is_negative(x), size - 2 ** (exponent_bits + fraction_bits), size)


def _from_bits(bits: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    g, bias, bits = bits.graph, 2 ** (exponent_bits - 1) - 1, bits.to(torch.int64)
    unsigned = g.where(bits < 0, bits + 2 ** (exponent_bits + fraction_bits), bits)
    field, infinity = (unsigned / 2**fraction_bits).maximum(1), (2 * bias + 1) * 2**fraction_bits
    fraction = (unsigned - (field - 1) * 2**fraction_bits).to(torch.float32) / 2**fraction_bits
    size = g.where(unsigned > infinity, math.nan, fraction * 2 ** (field - bias).to(torch.float32))
    return with_sign(g.where(unsigned.eq(infinity), math.inf, size), bits < 0)


@rule("view.dtype")
def _view_dtype(g: Graph, out: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is x.dtype or {dtype, x.dtype} == {torch.int8, torch.uint8}:
        return x
    for real, (whole, *widths) in _LAYOUTS.items():
        if {dtype, x.dtype} == {real, whole}:
            return (_to_bits if x.dtype is real else _from_bits)(x, *widths)
    raise Lacking(f"it reads the bits of a {x.dtype} as a {dtype}")
