"""Backward returns one value for each argument of `apply`: a tensor or None, and None for what is not a tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._findings.finding import Finding
from .._objects.functions import argument_names, backward_of
from . import codes, source


def _problem(ctx: Any, grads: tuple[Any, ...], is_tensor: Sequence[bool] | None) -> tuple[int | None, str] | None:
    """The position at fault, if it is one position, and what is wrong."""
    count = len(ctx.needs_input_grad)
    if len(grads) == 1 and isinstance(grads[0], list):
        return None, "returns a list, which autograd takes for one value"
    # PyTorch lets extra values pass if they are None.
    if len(grads) < count or any(grad is not None for grad in grads[count:]):
        values, arguments = (
            f"{len(grads)} value{'s' if len(grads) != 1 else ''}",
            f"{count} argument{'s' if count != 1 else ''}",
        )
        return None, f"returns {values}, but apply was given {arguments}"
    if is_tensor is None and len(ctx.next_functions) == sum(ctx.needs_input_grad):
        is_tensor = ctx.needs_input_grad
    for position, grad in enumerate(grads[:count]):
        if grad is not None and is_tensor is not None and not is_tensor[position]:
            return position, "returns a gradient for {}, which is not a tensor"
        if grad is not None and not isinstance(grad, torch.Tensor):
            return position, f"returns {type(grad).__name__} for {{}}, not a tensor or None"
    return None


def judge(
    function: Any, ctx: Any, grads: tuple[Any, ...], is_tensor: Sequence[bool] | None, last_line: int | None
) -> Iterator[Finding]:
    problem = _problem(ctx, grads, is_tensor)
    if problem is None:
        return
    position, wrong = problem
    backward, names = backward_of(function), argument_names(function, len(ctx.needs_input_grad))
    needs = zip(names, ctx.needs_input_grad, strict=True)
    example = ", ".join(f"grad_{name}" if needed else "None" for name, needed in needs)
    yield codes.GRADIENT_COUNT(
        f"{function.__name__}.backward {wrong if position is None else wrong.format(names[position])}",
        source.at(backward, source.return_that_ran(backward, last_line, len(grads))),
        help=f"Return a tensor or None for each of ({', '.join(names)}), in that order: return {example}",
    )
