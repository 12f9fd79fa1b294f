"""Dropout on both sides of a branch. The graph runs both, and must draw as often as eager, which runs one."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...._ir.graph import Node
from ...._torch_private.tracing import example_of
from .attempts import unexportable

# From a tensor and a probability, to the factors that dropout would multiply that tensor by.
Draw = Callable[[torch.Tensor, float], torch.Tensor]


def _anew(like: torch.Tensor, probability: float) -> torch.Tensor:
    return torch.dropout(torch.ones_like(like), probability, True)


class SharedDraws:
    """The first side of the branch `node` draws, by `outer` if it lies in another. The second gets the same factors."""

    def __init__(self, node: Node, outer: Draw | None) -> None:
        self._node, self._outer = node, outer or _anew
        self._drawn: list[tuple[Any, torch.Tensor]] = []

    @staticmethod
    def _kind(like: torch.Tensor, probability: float) -> Any:
        return probability, like.dtype, [example_of(number) for number in (*like.shape, *like.stride())]

    def first(self, like: torch.Tensor, probability: float) -> torch.Tensor:
        self._drawn.append((self._kind(like, probability), self._outer(like, probability)))
        return self._drawn[-1][1]

    def second(self, like: torch.Tensor, probability: float) -> torch.Tensor:
        kind, factors = self._drawn.pop(0) if self._drawn else (None, like)
        self._require(kind == self._kind(like, probability) and factors.shape == like.shape)
        return factors

    def finish(self) -> None:
        self._require(not self._drawn)

    def _require(self, holds: bool) -> None:
        if not holds:
            raise unexportable(
                "a gradient passes through it, and its sides draw other random numbers", self._node.location
            )


def _dropout(draw: Draw, tensor: torch.Tensor, probability: float, train: bool) -> torch.Tensor:
    return tensor * draw(tensor, probability)


def _attention(draw: Draw, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *settings: Any) -> torch.Tensor:
    mask, probability, is_causal, scale, is_grouped = settings
    if is_grouped:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = query @ key.transpose(-2, -1) * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf).to(scores.dtype) if mask.dtype is torch.bool else mask)
    # A row that attends to nothing gets zeros.
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return (weights * draw(weights, probability)) @ value


# By the name of an operator: the same with a `Draw` before its arguments.
WITH_DRAWS: dict[str, Callable[..., torch.Tensor]] = {"dropout": _dropout, "scaled_dot_product_attention": _attention}
