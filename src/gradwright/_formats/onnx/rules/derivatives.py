"""Backward operators in the formulas of eager's kernels.

PyTorch's decompositions of these are equal on paper, and differ where a value or a gradient isn't finite.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..graph import wide
from .layers import differences
from .table import decomposition

# How ATen names the reduction of a loss.
_MEAN = 1


def _widened(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.to(wide(x.dtype)) for x in tensors]


@decomposition("_softmax_backward_data")
def _softmax(grad: torch.Tensor, result: torch.Tensor, dim: int, _: Any) -> torch.Tensor:
    grad, result = _widened(grad, result)
    return result * (grad - (grad * result).sum(dim, keepdim=True))


@decomposition("nll_loss_backward nll_loss2d_backward")
def _nll_loss(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: Any, *settings: Any) -> torch.Tensor:
    (reduction, ignored, total_weight), dim = settings, min(x.dim() - 1, 1)
    target = target.reshape(()) if x.dim() == 1 else target
    classes = torch.where(target == ignored, 0, target.long())
    slopes = -(grad / total_weight if reduction == _MEAN else grad)
    slopes = torch.where(target == ignored, 0, slopes if weight is None else slopes * weight.take(classes))
    return torch.zeros_like(x).scatter(dim, classes.unsqueeze(dim), slopes.unsqueeze(dim))


@decomposition("smooth_l1_loss_backward")
def _smooth_l1_loss(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float) -> Any:
    grad, x, target = _widened(grad, x, target)
    gap = x - target
    slopes = torch.where(gap >= beta, 1, torch.where(gap <= -beta, -1, gap / beta))
    return slopes * (grad / x.numel() if reduction == _MEAN else grad)


@decomposition("soft_margin_loss_backward")
def _soft_margin_loss(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    odds = (-target * x).exp()
    slopes = -target * odds / (odds + 1)
    return slopes * (grad / x.numel() if reduction == _MEAN else grad)


@decomposition("native_layer_norm_backward")
def _layer_norm(grad: torch.Tensor, x: torch.Tensor, shape: Sequence[Any], *saved: Any) -> list[torch.Tensor]:
    grad, x, mean, scale = _widened(grad, x, *saved[:2])
    weight, count = saved[2], math.prod(shape)
    inner = list(range(x.dim() - len(shape), x.dim()))
    weighted, normalised = grad if weight is None else grad * weight, (x - mean) * scale
    total = weighted.sum(inner, keepdim=True)
    accurate = scale * (weighted - (total + normalised * (weighted * normalised).sum(inner, keepdim=True)) / count)
    # Eager doesn't centre `x` first. That loses digits, so it counts only for which elements are NaN.
    slope = (total * mean - (weighted * x).sum(inner, keepdim=True)) * scale**3 / count
    rough = scale * weighted + slope * x - (slope * mean + total * scale / count)
    for_input = torch.where(accurate.isfinite(), accurate, rough)
    return [for_input, (grad * normalised).sum_to_size(shape), grad.sum_to_size(shape)]


@decomposition("_cdist_backward")
def _cdist(grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, p: float, result: torch.Tensor) -> torch.Tensor:
    gaps, distance, grad = differences(a, b), result.unsqueeze(-1), grad.unsqueeze(-1)
    signs = torch.where(gaps.isnan(), gaps, gaps.sign())
    if p == 0:
        return torch.zeros_like(gaps).sum(-2)
    if p == 1:
        return (grad * signs).sum(-2)
    if p == math.inf:
        return (grad * signs * (1 - (gaps.abs() - distance).abs().ceil().clamp(max=1))).sum(-2)
    is_flat = (distance == 0) | ((gaps == 0) & (p < 1))
    return torch.where(is_flat, 0, grad * signs * gaps.abs() ** (p - 1) / distance ** (p - 1)).sum(-2)
