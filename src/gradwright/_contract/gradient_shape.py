"""A gradient has its input's shape, or one that the input broadcasts to, which autograd sums."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .._findings.finding import Finding
from .._objects.functions import argument_names, backward_of
from .._torch_private.functions import expected_shapes
from . import codes, source


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _advice(name: str, actual: tuple[int, ...], expected: tuple[int, ...], others: list[str]) -> str:
    if others:
        return f"That is the shape of {others[0]}. Return the gradients in the order of forward's arguments."
    if len(actual) > 1 and sorted(actual) == sorted(expected):
        return "It has the right sizes in another order. Transpose it back; reshaping would scramble it."
    if math.prod(actual) == math.prod(expected):
        return f"Keep the shape in forward, with ctx.shape = {name}.shape, and return the gradient .reshape(ctx.shape)."
    if math.prod(actual) < math.prod(expected):
        return f"Spread it over the elements of {name}: expand what forward summed, and scatter what it selected."
    return f"Sum it over the dimensions along which forward repeated {name}."


def judge(function: Any, ctx: Any, grads: tuple[Any, ...], last_line: int | None) -> Iterator[Finding]:
    shapes = expected_shapes(ctx)
    for position, expected in shapes.items():
        grad = grads[position]
        if not isinstance(grad, torch.Tensor) or grad.is_nested or _broadcasts_to(expected, tuple(grad.shape)):
            continue
        backward, names = backward_of(function), argument_names(function, len(ctx.needs_input_grad))
        returned = source.return_that_ran(backward, last_line, len(grads))
        cause = source.at(backward, returned)
        computed = source.computed_at(backward, returned, position, "it is computed here")
        others = [names[other] for other, shape in shapes.items() if shape == tuple(grad.shape)]
        yield codes.GRADIENT_SHAPE(
            f"{function.__name__}.backward returns a gradient of shape {list(grad.shape)} for {names[position]}, "
            f"whose shape is {list(expected)}",
            cause,
            related=(computed,) if computed.line != cause.line else (),
            help=_advice(names[position], tuple(grad.shape), expected, others),
        )
