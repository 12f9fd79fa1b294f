"""Text that is made of sizes or tensors, such as the message for an error that never comes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._objects.trees import leaves, tree_map
from .sequences import SymList
from .signature import is_plain
from .symbols import Symbolic


class Text(Symbolic):
    """A string that is worked out only when something looks at it, since that fixes the sizes in it."""

    __slots__ = ("_make", "is_filled")

    def __init__(self, make: Callable[[], str], *, is_filled: bool = False) -> None:
        """`is_filled` says that it is known not to be empty."""
        self._make, self.is_filled = make, is_filled

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def concrete(self) -> Any:
        return self._make()

    def __bool__(self) -> bool:
        return self.is_filled or bool(self.concrete())

    def __str__(self) -> str:
        return self._make()

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __eq__(self, other: Any) -> Any:
        return self.concrete() == spelled(other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"'str' object has no attribute {name!r}")
        return getattr(self.concrete(), name)


def spelled(value: Any) -> Any:
    return value.concrete() if type(value) is Text else value


def joined(parts: Sequence[Any]) -> Any:
    """`"".join(parts)`."""
    if Text not in map(type, parts):
        return "".join(parts)
    is_filled = any(part.is_filled if type(part) is Text else part for part in parts)
    return Text(lambda: "".join(map(spelled, parts)), is_filled=is_filled)


def later(make: Callable[..., str], args: Sequence[Any]) -> Text | None:
    """`make(*args)` as a `Text`. None if no argument varies, or if one is an object that may change meanwhile."""
    varying = [issubclass(type(leaf), Symbolic | torch.Tensor | torch.device) for leaf in leaves(list(args))]
    if not any(varying) or not all(on or is_plain(leaf) for on, leaf in zip(varying, leaves(list(args)), strict=True)):
        return None
    if any(type(leaf) is SymList for leaf in leaves(list(args))):
        return None
    copies = tree_map(lambda leaf: leaf, list(args))
    return Text(lambda: make(*copies))
