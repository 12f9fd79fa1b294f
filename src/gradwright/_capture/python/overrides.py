"""`__torch_function__` on objects that aren't tensors, such as a quantised value that carries its scale."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._objects.trees import is_sequence
from ..symbols import Symbolic
from .attributes import Attributes


def overriders(args: Sequence[Any]) -> list[Any]:
    """One argument of each type that takes over torch functions, in the order in which PyTorch asks them."""
    found: list[Any] = []
    for arg in args:
        for item in arg if is_sequence(arg) and not _overrides(arg) else [arg]:
            if _overrides(item) and type(item) not in map(type, found):
                bases = (i for i, other in enumerate(found) if issubclass(type(item), type(other)))
                found.insert(next(bases, len(found)), item)
    return found


def _overrides(value: Any) -> bool:
    return hasattr(type(value), "__torch_function__") and not issubclass(type(value), torch.Tensor | Symbolic)


def hand_over(m: Attributes, function: Any, relevant: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """`torch.overrides.handle_torch_function`."""
    takers = overriders(relevant)
    for taker in takers:
        method = m.load_attribute(taker, "__torch_function__")
        result = m.call(method, [function, tuple(map(type, takers)), args, kwargs], {})
        if result is not NotImplemented:
            return result
    raise TypeError(f"no implementation found for {function.__name__} on {[type(taker) for taker in takers]}")
