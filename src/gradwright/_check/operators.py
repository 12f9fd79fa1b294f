"""An operator of `torch.library` as an ordinary Function, with the operator's own backward and `setup_context`."""

import functools
from typing import Any

import torch

from .._torch_private.registered import Registration

# For each value, the length of the list of tensors that it is, or None. `apply` takes such a list item by item.
_Lengths = list[int | None]


def _lengths(values: tuple[Any, ...]) -> _Lengths:
    return [len(v) if isinstance(v, list) and v and all(map(torch.is_tensor, v)) else None for v in values]


def _flat(values: tuple[Any, ...], lengths: _Lengths) -> tuple[Any, ...]:
    """Values that don't fit are left as they are, for the rule about their number to find."""
    if len(values) != len(lengths):
        return values
    groups = ([v] if length is None else v or [None] * length for v, length in zip(values, lengths, strict=True))
    return tuple(item for group in groups for item in group)


def _nested(flat: tuple[Any, ...], lengths: _Lengths) -> tuple[Any, ...]:
    items = iter(flat)
    return tuple(next(items) if length is None else [next(items) for _ in range(length)] for length in lengths)


def _results(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def as_function(
    registration: Registration, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """The Function, and its arguments for this call of the operator."""
    lengths = _lengths(args)

    def forward(ctx: Any, *flat: Any) -> Any:
        inputs = _nested(flat, lengths)
        output = registration.operator(*inputs, **keywords)
        if registration.setup_context is not None:
            more = {"keyword_only_inputs": keywords} if keywords else {}
            registration.setup_context(ctx=ctx, inputs=inputs, output=output, **more)
        ctx.gradwright_lengths = _lengths(_results(output))
        return _flat(_results(output), ctx.gradwright_lengths)

    def backward(ctx: Any, *grads: Any) -> Any:
        needs, ctx.needs_input_grad = ctx.needs_input_grad, _nested(ctx.needs_input_grad, lengths)
        try:
            return _flat(_results(registration.backward(ctx, *_nested(grads, ctx.gradwright_lengths))), lengths)
        finally:
            ctx.needs_input_grad = needs

    names = [
        name if length is None else f"{name}[{index}]"
        for name, length in zip(registration.names, lengths, strict=True)
        for index in range(length or 1)
    ]
    # Findings then point into the user's functions.
    shown = registration.kernel or registration.setup_context or registration.backward
    members = {
        "forward": staticmethod(functools.wraps(shown)(forward)),
        "backward": staticmethod(functools.wraps(registration.backward)(backward)),
        "_gradwright_arguments": names,
    }
    return type(name_of(registration), (torch.autograd.Function,), members), _flat(args, lengths)


def name_of(registration: Registration) -> str:
    return str(registration.operator.name())
