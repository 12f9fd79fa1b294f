"""Inputs that lie on a surface. A backward may then be right only for changes that stay on it, as PyTorch's own are."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .mapping import noise
from .pair import Pair, flat, shaped

_NORMALISED = "summing to one", "of unit length"


def _nearly(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= 1e-5 * b.abs().max())


def _tangents(x: Tensor) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    if x.dim() >= 2 and x.shape[-1] == x.shape[-2] > 1 and x.any():
        if _nearly(x.mH, x):
            yield "symmetric", lambda v: (v + v.mH) / 2
        if torch.equal(x.tril(), x):
            yield "lower triangular", torch.tril
        if torch.equal(x.triu(), x):
            yield "upper triangular", torch.triu
    if x.dim() >= 1 and x.shape[-1] > 1 and not x.is_complex():
        ones = torch.ones_like(x[..., 0])
        if _nearly(x.sum(-1), ones):
            yield _NORMALISED[0], lambda v: v - x * v.sum(-1, keepdim=True)
        if _nearly(x.square().sum(-1), ones):
            yield _NORMALISED[1], lambda v: v - x * (v * x).sum(-1, keepdim=True)


def is_normalised(x: Tensor) -> bool:
    return any(name in _NORMALISED for name, _ in _tangents(x))


def _on_vectors(tangent: Callable[[Tensor], Tensor], like: Tensor, direction: Tensor) -> Tensor:
    return flat(tangent(shaped(direction, like)))


def _ignores_the_rest(pair: Pair, restrict: Callable[[Tensor], Tensor]) -> bool:
    """Whether forward or backward leaves out the other triangle. If neither does, the zeros there are chance."""
    rest, y = noise(pair.x, 0) - restrict(noise(pair.x, 0)), pair.value(pair.x)
    return torch.equal(pair.value(pair.x + rest), y) or not (pair.gradient(pair.x, noise(y, 0)) * rest).any()


def constraints(pair: Pair) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Each property that the example has, with what makes a flat direction keep it."""
    like = pair.like.to("cpu", torch.complex128 if pair.like.is_complex() else torch.float64)
    for name, tangent in _tangents(like):
        restrict = functools.partial(_on_vectors, tangent, like)
        if not name.endswith("triangular") or _ignores_the_rest(pair, restrict):
            yield name, restrict
