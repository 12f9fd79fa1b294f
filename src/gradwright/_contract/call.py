"""One call of a Function, as the rules see it."""

from dataclasses import dataclass
from typing import Any

import torch

from .._objects.functions import argument_names


@dataclass(frozen=True)
class ForwardCall:
    """Valid only until `apply` returns: it holds the tensors of the call, and PyTorch then rearranges `ctx`."""

    function: Any
    args: tuple[Any, ...]
    ctx: Any
    # Always a tuple, even where forward returned one value.
    outputs: tuple[Any, ...]
    # The last line of forward that ran, if we could follow it.
    last_line: int | None = None

    def named_inputs(self) -> list[tuple[str, torch.Tensor]]:
        names = argument_names(self.function, len(self.args))
        return [(name, arg) for name, arg in zip(names, self.args, strict=True) if isinstance(arg, torch.Tensor)]


def is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def as_tuple(value: Any) -> tuple[Any, ...]:
    """As autograd reads the result of forward or backward: a list is one value."""
    return tuple(value) if isinstance(value, tuple) else (value,)
