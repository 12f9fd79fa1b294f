"""Steering autograd: with stock operators that survive `run_decompositions`, and while a trace runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...._ir.graph import GUARD_PREFIX
from ...._ir.linear_terms import none_of
from ...._torch_private.tracing import assert_true, reduce_segments


def without_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """`run_decompositions` silently removes `detach`, and leaves this."""
    return torch.ops.aten.view.dtype(tensor, tensor.dtype)  # type: ignore[no-any-return]


def once_differentiable_zero(tensor: torch.Tensor) -> torch.Tensor:
    """A zero that depends on `tensor`, and has neither a second derivative nor one in forward mode."""
    nothing = none_of(tensor).reshape(0)
    nothing = nothing if nothing.dtype is torch.float32 else nothing.float()
    return reduce_segments(nothing, "sum", offsets=nothing.new_zeros(2, dtype=torch.int64), unsafe=True).sum()


def refuse_tangent(tensor: torch.Tensor) -> None:
    """Raises in forward mode, if `tensor` has a tangent. The assertion keeps that from being dropped as unused."""
    assert_true(
        once_differentiable_zero(tensor.real if tensor.is_complex() else tensor) == 0, "a sum of nothing isn't 0"
    )


def negated_zero(term: torch.Tensor) -> torch.Tensor:
    """Zeros with the gradient of `-term`, even where `term` isn't finite and so can't be cancelled by subtraction.

    A scatter with a repeated index keeps one of the values, and passes the gradient to all. On the CPU it keeps the
    last. Elsewhere it may keep either, which matters only where `term` isn't finite, and is checked.
    """
    cancelled = without_gradient(term) - term
    both = torch.stack([cancelled, torch.zeros_like(cancelled)])
    index = both.new_zeros((), dtype=torch.int64).expand(both.shape)
    zeros = both.new_zeros((1, *term.shape)).scatter(0, index, both).squeeze(0)
    assert_true(zeros.sum() == 0, f"{GUARD_PREFIX}a Function's inputs and slopes are finite, except on the CPU")
    return zeros


def with_gradient_of(term: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, which have no gradient, with that of `term`. Subtracting zero keeps even the sign of a zero."""
    return values - negated_zero(term)


def attach(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[Any],
    backward: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
    differentiable: Sequence[bool],
    materialize_grads: bool = True,
) -> Sequence[torch.Tensor]:
    """`outputs`, as the results of a Function of `inputs`. `backward` takes those results and their gradients.

    This counts for autograd that runs during the trace. The graph gets only aliases.
    """
    results: list[torch.Tensor] = []

    class Attached(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: Any) -> tuple[torch.Tensor, ...]:
            aliases = tuple(torch.ops.aten.alias(output) for output in outputs)
            ctx.mark_non_differentiable(*[alias for alias, on in zip(aliases, differentiable, strict=True) if not on])
            ctx.set_materialize_grads(materialize_grads)
            return aliases

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            return tuple(backward(results, grads))

    function: Any = Attached
    results += function.apply(*inputs)
    return results
