"""Operators that PyTorch's tracer computes or differentiates by another formula than eager does, in eager's.

The two agree on paper. They differ at ties, on empty tensors, and where a value or a gradient isn't finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import Aten
from ...._objects.trees import leaves, tree_map
from ...._torch_private.older import DET_HAS_SHORTCUT
from ...._torch_private.operators import Overload
from ...._torch_private.tracing import example_of, is_certain, require_size
from .gradients import attach
from .memory import Ref
from .numbers import Held

if TYPE_CHECKING:
    from .replayer import Replayer

aten = torch.ops.aten
# How ATen names the reduction of a loss.
_NONE, _MEAN = 0, 1


def has_gradient(x: torch.Tensor) -> bool:
    """Whether autograd records what is computed from `x`, in the trace."""
    return x.requires_grad and torch.is_grad_enabled()


def _with_backward(
    result: torch.Tensor, x: torch.Tensor, backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`result`, as a function of `x`. `backward` takes that result and its gradient."""
    if not has_gradient(x):
        return result
    return attach([result.detach()], [x], lambda results, grads: [backward(results[0], grads[0])], [True])[0]


def _picked(op: Overload) -> Callable[..., Any]:
    """One of all the elements. Those that equal it share its gradient, and the others get 0 even of a NaN."""

    def pick(x: torch.Tensor) -> Any:
        def backward(result: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
            equal = (x == result) | (x.isnan() & result.isnan())
            return torch.where(equal, grad / equal.sum(), 0)

        return _with_backward(op(x), x, backward)

    return pick


def _others_multiplied(x: torch.Tensor, dim: int) -> torch.Tensor:
    """For each element, the product of all the others along `dim`."""
    one = x.new_ones([1 if number == dim else size for number, size in enumerate(x.shape)])
    before, after = (torch.cat([one, y], dim).narrow(dim, 0, x.size(dim)).cumprod(dim) for y in (x, x.flip(dim)))
    return before * after.flip(dim)


def _product_along(x: torch.Tensor, dim: int, keep: bool, dtype: Any) -> Any:
    """Eager divides the product by each element, unless there is a zero anywhere."""
    if not has_gradient(x) or not x.dim() or dtype is not None:
        return NotImplemented
    dim %= x.dim()

    def backward(result: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        has_zero = (x == 0).any()
        return grad * torch.where(has_zero, _others_multiplied(x, dim), result / torch.where(has_zero, 1, x))

    result = _with_backward(x.prod(dim, True), x, backward)
    return result if keep else result.squeeze(dim)


def _product(x: torch.Tensor, dtype: Any) -> Any:
    return _product_along(x.flatten(), 0, False, dtype) if has_gradient(x) and x.dim() else NotImplemented


def _determinant(x: torch.Tensor) -> Any:
    """That of a single element is the element, whose slope is 1 even if it isn't finite."""
    if not (DET_HAS_SHORTCUT and has_gradient(x)) or is_certain(x.size(-1) != 1):
        return NotImplemented
    is_single = torch.full((), x.size(-1), device=x.device) == 1
    general = torch.linalg.det(torch.where(is_single, 1, x))
    return torch.where(is_single, x.sum((-2, -1)), general)


def _reduced(losses: torch.Tensor, slopes: torch.Tensor, x: torch.Tensor, reduction: int) -> torch.Tensor:
    """A loss, from that of each row of `x` and its `slopes`."""
    if reduction == _NONE:
        return _with_backward(losses, x, lambda _, grad: (slopes * grad.unsqueeze(-1)).reshape(x.shape))
    count = losses.numel() if reduction == _MEAN else 1
    return _with_backward(losses.sum() / count, x, lambda _, grad: (slopes * (grad / count)).reshape(x.shape))


def _multi_margin_loss(x: torch.Tensor, target: torch.Tensor, p: int, margin: Any, weight: Any, reduction: int) -> Any:
    """A class counts only if its shortfall is above zero, which a NaN is not."""
    scores, chosen = torch.atleast_2d(x), target.reshape(-1, 1)
    require_size(chosen.size(0) == scores.size(0))
    is_chosen = torch.arange(scores.size(1), device=x.device) == chosen
    shortfalls = margin - scores.gather(1, chosen) + scores
    counts, scale = (shortfalls > 0) & ~is_chosen, (1 if weight is None else weight.take(chosen)) / scores.size(1)
    losses = torch.where(counts, shortfalls**p * scale, 0).sum(1)
    slopes = torch.where(counts, p * shortfalls ** (p - 1) * scale, 0)
    slopes = torch.where(is_chosen, -slopes.sum(1, True), slopes)
    return _reduced(losses if target.dim() else losses.squeeze(0), slopes, x, reduction)


def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """The labels of a row end at its first -1."""
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    for size, other in zip(scores.shape, labels.shape, strict=True):
        require_size(size == other)
    is_label = (labels < 0).cumsum(1) == 0
    # As in eager, this raises for any label below -1, even after the end.
    chosen = torch.where(labels == -1, 0, labels)
    is_class = torch.zeros_like(labels).scatter_add(1, chosen, is_label.long()) > 0
    shortfalls = 1 - scores.gather(1, chosen).unsqueeze(2) + scores.unsqueeze(1)
    counts = (shortfalls > 0) & is_label.unsqueeze(2) & ~is_class.unsqueeze(1)
    losses = torch.where(counts, shortfalls, 0).sum((1, 2)) / scores.size(1)
    slopes = counts.sum(1).scatter_add(1, chosen, -counts.sum(2)).to(x.dtype) / scores.size(1)
    return _reduced(losses if x.dim() == 2 else losses.squeeze(0), slopes, x, reduction)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *settings: Any) -> Any:
    """Eager's fused kernel overwrites the scores of later keys. Adding -inf to them would keep a NaN."""
    mask, dropout, is_causal, scale, _ = settings
    shapes = [[example_of(size) for size in (*x.shape[:-2], x.size(-1))] for x in (query, key, value)]
    if mask is not None or dropout or not is_causal or query.dim() != 4 or not shapes[0] == shapes[1] == shapes[2]:
        return NotImplemented
    dtype = query.dtype
    query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
    if scale is None:
        scale = torch.full((), query.size(-1), dtype=query.dtype, device=query.device).rsqrt()
    rows, columns = (torch.arange(x.size(-2), device=x.device) for x in (query, key))
    scores = (query @ key.mT * scale).masked_fill(rows.unsqueeze(1) < columns, -math.inf)
    return (aten._safe_softmax(scores, -1) @ value).to(dtype)


# Each gives NotImplemented where the tracer does well as it is.
FORMS: dict[Overload, Callable[..., Any]] = {
    **{op: _picked(op) for op in (aten.max.default, aten.min.default, aten.median.default)},
    aten.prod.default: _product,
    aten.prod.dim_int: _product_along,
    aten.det.default: _determinant,
    aten.linalg_det.default: _determinant,
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.multilabel_margin_loss.default: _multilabel_margin_loss,
    aten.scaled_dot_product_attention.default: _attention,
}


def run_form(replayer: Replayer, node: Aten, forms: Mapping[Overload, Callable[..., Any]]) -> list[Ref]:
    """The results of `node`, or none if `forms` leave it to the tracer."""
    if node.op not in forms:
        return []

    def number(arg: Any) -> Any:
        if isinstance(arg, Held) and replayer.is_fixed(node) and arg.example is not None:
            return replayer.fix(arg, node)
        return arg.tensor.item() if isinstance(arg, Held) and not arg.tensor.is_floating_point() else arg

    args, cut = tree_map(number, replayer.read(node.args)), not replayer.records(node)
    if any(isinstance(arg, Held) for arg in leaves(args)):
        return []
    result = forms[node.op](*replayer.tensors(args, cut=cut))
    return [] if result is NotImplemented else [replayer.refs(result, replayer.flow([] if cut else args))]
