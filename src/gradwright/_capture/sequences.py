"""Stand-ins for sequences whose length differs from call to call: shapes, lists of tensors, ranges."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._ir.graph import Kind, Value
from .._objects.trees import is_sequence
from .policy import Restart
from .symbols import Symbolic, compute, concrete, concrete_hint, describe, negate, number_kind

if TYPE_CHECKING:
    from .recorder import Recorder


class SymSeq(Symbolic):
    """A shape or a tuple of tensors, whose length stays open until something iterates over it."""

    __slots__ = ("example", "recorder", "text", "value")

    def __init__(self, recorder: Recorder, value: Value, example: list[Any], text: str) -> None:
        self.recorder, self.value, self.example, self.text = recorder, value, example, text

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size if self.value.kind is Kind.INTS else tuple

    def length(self) -> Any:
        return self.recorder.prim("length", self, text=f"len({self.text})")

    def concrete(self) -> Any:
        return torch.Size(concrete(tuple(self))) if self.value.kind is Kind.INTS else tuple(self)

    def numel(self) -> Any:
        return math.prod(self)

    def __len__(self) -> int:
        return int(self.length())

    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(len(self))])

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            if type(index) is int and not -len(self.example) <= index < len(self.example):
                len(self)
                raise IndexError("tuple index out of range")
            return self.recorder.prim("get", self, index, text=f"{self.text}[{describe(index)}]")
        if index.step is not None:
            return tuple(self)[index]
        start, stop = 0 if index.start is None else index.start, 2**62 if index.stop is None else index.stop
        return self.recorder.prim("slice", self, start, stop, text=f"a part of {self.text}")

    def _like(self, other: Any) -> Any:
        """`other` as a sequence of this kind, or None."""
        if type(other) is SymSeq:
            return other if other.value.kind is self.value.kind else None
        ints = self.value.kind is Kind.INTS
        if not isinstance(other, tuple):
            return None
        fits = all(number_kind(item) is Kind.INT if ints else isinstance(item, torch.Tensor) for item in other)
        return self.recorder.prim(self.value.kind.value, tuple(other), text=repr(len(other))) if fits else None

    def __add__(self, other: Any) -> Any:
        right = self._like(other)
        return tuple(self) + other if right is None else self.recorder.prim("concat", self, right, text="a shape")

    def __radd__(self, other: Any) -> Any:
        left = self._like(other)
        return other + tuple(self) if left is None else self.recorder.prim("concat", left, self, text="a shape")

    def __mul__(self, count: Any) -> Any:
        return tuple(self) * count

    def __eq__(self, other: Any) -> Any:
        right = self._like(other) if self.value.kind is Kind.INTS else None
        if right is None:
            return is_sequence(other) and tuple(self) == other
        return self.recorder.prim("same_ints", self, right, text=f"{self.text} == {describe(concrete_hint(other))}")

    def __ne__(self, other: Any) -> Any:
        return negate(self == other)

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __getattr__(self, name: str) -> Any:
        if name not in ("index", "count"):
            raise AttributeError(f"'tuple' object has no attribute {name!r}")
        return getattr(tuple(self), name)


class SymList(Symbolic):
    """A list of tensors that grows in staged code. Any other use makes the next attempt treat it as a plain list."""

    # Staging sees, and rolls back, only what is in `__dict__`.
    __slots__ = ("__dict__", "_has_views", "_last", "_origin", "_policy")

    def __init__(self, recorder: Recorder, origin: object, views: SymSeq | None = None) -> None:
        """It may start with `views` of what eager has in it. Then only an operator may read it."""
        self._policy, self._origin, self._has_views = recorder.policy, origin, views is not None
        self.items: SymSeq = recorder.prim("tensors", (), text="a list") if views is None else views
        # The items as the last `append` left them, and what it added.
        self._last: tuple[SymSeq | None, Any] = None, None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def _plain(self, *args: Any) -> Any:
        self._policy.growing_lists[self._origin] = False
        raise Restart

    def concrete(self) -> Any:
        return self._plain()

    def append(self, item: Any) -> None:
        self.items = self.items + (item,) if isinstance(item, torch.Tensor) else self._plain()  # noqa: RUF005
        self._last = self.items, item

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> Any:  # type: ignore[misc]
        self.extend(items)
        return self

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        """As with a list, an item that is appended on the way is reached too."""
        index = 0
        while index < len(self):
            yield self[index]
            index += 1

    def indexed(self) -> SymIter:
        items = self._plain() if self._has_views else self.items

        def item(index: Any) -> Any:
            return items[index] if self.items is items else self._plain()

        return SymIter(items.length(), item)

    def __getitem__(self, index: Any) -> Any:
        is_just_added = type(index) is int and index == -1 and self._last[0] is self.items
        return self._last[1] if is_just_added else self._plain() if self._has_views else self.items[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        return self._plain()

    __add__ = __radd__ = __mul__ = __setitem__ = __delitem__ = __eq__ = _plain


class SymIter(Symbolic):
    """A sequence that a `for` loop can run over a symbolic number of times: a `range`, or the rows of a tensor."""

    __slots__ = ("_clamped", "item", "length")

    def __init__(self, length: Any, item: Callable[[Any], Any], *, clamped: bool = True) -> None:
        """Unless `clamped`, `length` may be negative."""
        self.length, self.item, self._clamped = length, item, clamped

    def count(self) -> Any:
        return self.length if self._clamped else compute("max", self.length, 0)

    def concrete(self) -> Any:
        return list(self)

    def __len__(self) -> int:
        return max(int(self.length), 0)

    def __iter__(self) -> Iterator[Any]:
        """The length is fixed only when the first item is asked for."""
        for index in range(len(self)):
            yield self.item(index)

    def __getitem__(self, index: Any) -> Any:
        return self.concrete()[index]
