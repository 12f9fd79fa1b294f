"""The `ctx` that a Function gets while it is recorded."""

from collections.abc import Callable, Iterator
from typing import Any


class Needs:
    """The stand-in for `ctx.needs_input_grad`. Only the flags that are looked at make the recording specific."""

    __slots__ = ("_count", "_read")

    def __init__(self, count: int, read: Callable[[int], bool]) -> None:
        self._count, self._read = count, read

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bool]:
        return map(self._read, range(self._count))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        return tuple(map(self._read, chosen)) if isinstance(chosen, range) else self._read(chosen)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other


class Context:
    # Staging sees, and rolls back, only what is in `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "needs_input_grad", "unpack_saved")

    def __init__(self, needs: Needs) -> None:
        self.needs_input_grad = needs
        self.unpack_saved: Callable[[], tuple[Any, ...]] = tuple
        self.to_save: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.unpack_saved()

    saved_variables = saved_tensors
