"""What each value of a recording is on the example, and which value each of the user's objects stands for."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from .._ir.graph import Value


class Examples(MutableMapping[Value, Any]):
    """A tensor that has been `released` lives only while the user's code holds it, as it would in eager."""

    def __init__(self) -> None:
        self._kept: dict[Value, Any] = {}
        self._released: weakref.WeakValueDictionary[Value, torch.Tensor] = weakref.WeakValueDictionary()
        # By the `id` of a holder, its value. Kept holders stay alive here, so that no other object gets their `id`.
        self._holders: dict[int, tuple[Any, Value]] = {}
        self._released_ids: dict[int, Value] = {}

    def bind(self, holder: Any, value: Value) -> None:
        self._holders[id(holder)] = holder, value

    def value_of(self, holder: Any) -> Value | None:
        if id(holder) in self._holders:
            return self._holders[id(holder)][1]
        value = self._released_ids.get(id(holder))
        return value if value is not None and holder is not None and self._released.get(value) is holder else None

    def release(self, value: Value) -> None:
        """`value` is a tensor that is its own holder."""
        tensor = self._released[value] = self._kept.pop(value)
        del self._holders[id(tensor)]
        self._released_ids[id(tensor)] = value

    def keep(self, value: Value) -> None:
        """Undoes `release`."""
        tensor = self._released.pop(value, None)
        if tensor is not None:
            self._kept[value] = tensor
            self.bind(tensor, value)

    def clear(self) -> None:
        for table in (self._kept, self._released, self._holders, self._released_ids):
            table.clear()

    def __getitem__(self, value: Value) -> Any:
        return self._kept[value] if value in self._kept else self._released[value]

    def __setitem__(self, value: Value, example: Any) -> None:
        self._kept[value] = example

    def __delitem__(self, value: Value) -> None:
        del self._kept[value]

    def __iter__(self) -> Iterator[Value]:
        return iter([*self._kept, *self._released])

    def __len__(self) -> int:
        return len(self._kept) + len(self._released)
