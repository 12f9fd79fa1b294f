"""Operators that PyTorch's tracer would make specific to the example's sizes, in forms that it leaves general."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...._torch_private import tracing as private
from ...._torch_private.operators import Overload, overloads
from . import operators
from .gradients import attach

aten = torch.ops.aten


def _distances(*args: Any) -> Any:
    # It picks one of two algorithms by the number of rows, and either is right for any.
    with private.unguarded():
        return operators.call(aten.cdist.default, args)


def _triangle(part: Callable[..., torch.Tensor], rows: Any, columns: Any, offset: Any, *options: Any) -> Any:
    if all(type(size) is int for size in (rows, columns)):
        return NotImplemented
    dtype, _, device, _ = options
    places = part(torch.ones((rows, columns), dtype=torch.bool, device=device), offset).nonzero().t()
    return places if dtype in (None, torch.int64, 4) else aten.to.dtype(places, dtype)


def _linear(tensor: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    """The derivative of a product with one column asks whether it has one row too, which data may decide."""
    if all(private.example_of(size) is not None for size in tensor.shape) or weight.dim() != 2:
        return NotImplemented
    if weight.size(0) != 1 and weight.size(1) != 1:
        return NotImplemented
    product = (tensor.unsqueeze(-2) * weight).sum(-1)
    return product if bias is None else product + bias


def _convolution_gradients(grad: torch.Tensor, tensor: torch.Tensor, weight: torch.Tensor, *more: Any) -> Any:
    """PyTorch's derivative of this fixes every size. With respect to `grad`, it is the convolution again."""
    if not grad.requires_grad or tensor.requires_grad or weight.requires_grad or not torch.is_grad_enabled():
        return NotImplemented
    *settings, wanted = more[1:]
    found = aten.convolution_backward.default(grad.detach(), tensor, weight, *more)
    asked = [index for index, flag in enumerate(wanted) if flag]

    def transposed(_: Any, seeds: Sequence[torch.Tensor]) -> list[Any]:
        parts: list[Callable[[torch.Tensor], Any]] = [
            lambda seed: aten.convolution.default(seed, weight, None, *settings),
            lambda seed: aten.convolution.default(tensor, seed, None, *settings),
            lambda seed: seed.reshape(-1, *[1] * (grad.dim() - 2)).expand_as(grad),
        ]
        return [functools.reduce(torch.add, [parts[index](seed) for index, seed in zip(asked, seeds, strict=True)])]

    results = dict(zip(asked, attach([found[i] for i in asked], [grad], transposed, [True] * len(asked)), strict=True))
    return tuple(map(results.get, range(3)))


def _covariance(tensor: torch.Tensor, correction: int, counts: Any, weights: Any) -> Any:
    """PyTorch's own looks at values, only to warn about too few observations."""
    if counts is not None or weights is not None or not tensor.is_floating_point() or tensor.dim() > 2:
        return NotImplemented
    rows = tensor if tensor.dim() == 2 else tensor.reshape(1, -1)
    centred = rows - rows.mean(1, keepdim=True)
    divisor = (rows.new_ones(rows.size(1), dtype=torch.int64).sum() - correction).clamp(min=0)
    product = centred @ centred.t() / divisor
    # One variable gives a scalar, so the rank depends on the number of rows.
    return product.reshape(()) if rows.size(0) == 1 else product


def _correlation(tensor: torch.Tensor) -> Any:
    covariance = _covariance(tensor, 1, None, None)
    if covariance is NotImplemented:
        return NotImplemented
    if covariance.dim() == 0:
        return covariance / covariance
    deviation = covariance.diagonal().sqrt()
    return (covariance / deviation.unsqueeze(1) / deviation.unsqueeze(0)).clamp(-1, 1)


def _grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: Any, bias: Any, dtype: Any) -> Any:
    """Each run of rows is multiplied by a matrix of its own. PyTorch traces that for bfloat16 only."""
    if (rows.dim(), matrices.dim()) != (2, 3) or ends is None or bias is not None or dtype not in (None, rows.dtype):
        return NotImplemented
    groups = (torch.arange(rows.size(0), device=rows.device).unsqueeze(1) >= ends).sum(1)
    result = rows.new_zeros((rows.size(0), matrices.size(2)))
    for group, matrix in enumerate(matrices.unbind()):
        own = (groups == group).nonzero().squeeze(1)
        result = result.index_put([own], rows.index_select(0, own) @ matrix)
    return result


# Each gives NotImplemented where the operator does well as it is.
_REWRITES: dict[Overload, Callable[..., Any]] = {
    aten.cdist.default: _distances,
    aten.triu_indices.default: functools.partial(_triangle, torch.triu),
    aten.tril_indices.default: functools.partial(_triangle, torch.tril),
    aten.cov.default: _covariance,
    aten.corrcoef.default: _correlation,
    aten.linear.default: _linear,
    overloads("_grouped_mm")[0]: _grouped_product,
    aten.convolution_backward.default: _convolution_gradients,
}


def call(op: Overload, args: Sequence[Any]) -> Any:
    result = _REWRITES[op](*args) if op in _REWRITES else NotImplemented
    return operators.call(op, args) if result is NotImplemented else result
