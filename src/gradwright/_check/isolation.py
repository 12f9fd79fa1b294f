"""Keeps a check from leaving a trace on the user's arguments, Function and settings."""

import contextlib
import inspect
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._contract.observe import ForwardCall, observing
from .._findings.finding import Finding
from .._state import MISSING, Slot, Snapshot, TensorBackup, is_own_generator, neutral_context


class Quiet:
    """A listener that wants nothing. Inside a doctor, it hides the faults that we provoke."""

    def wants(self, function: type) -> bool:
        return False

    def found(self, finding: Finding) -> None:
        pass

    def forward_ended(self, call: ForwardCall) -> None:
        pass

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


class State:
    """What a Function could change: its classes, the globals that its code names, and the objects passed to it."""

    def __init__(self, function: Any, objects: Any) -> None:
        self._snapshot = Snapshot().add(objects)
        self._globals: dict[tuple[int, str], tuple[Slot, Any]] = {}
        stock = torch.autograd.Function.__mro__
        pending: list[Any] = [cls for cls in function.__mro__ if cls not in stock and cls is not torch.nn.Module]
        seen: set[int] = set()
        modules = {cls.__module__ for cls in pending}
        while pending:
            item = pending.pop()
            item = item.__func__ if isinstance(item, staticmethod | classmethod) else item
            item = inspect.unwrap(item) if isinstance(item, types.FunctionType) else item
            self._snapshot.add(item)
            if id(item) in seen or not isinstance(item, type | types.FunctionType) or item.__module__ not in modules:
                continue
            seen.add(id(item))
            if isinstance(item, type):
                self._snapshot.add_shallow(item)
                pending += vars(item).values()
                continue
            pending += [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
            for name in _names_in(item.__code__):
                slot = Slot(item.__globals__, name)
                self._globals[slot.identity] = slot, slot.read()
                pending += [slot.read()] * (slot.read() is not MISSING)
        tensors = [t for t in self._snapshot.tensors if not torch.nn.parameter.is_lazy(t) and not t.is_nested]
        self._backups = [TensorBackup(tensor) for tensor in tensors]
        generators = [Slot(value) for value in self._snapshot.objects() if is_own_generator(value)]
        self._generators = [(slot, slot.read()) for slot in generators]

    def changed(self) -> list[str]:
        """The names of the attributes, keys and globals that have been assigned."""
        slots = [slot for slot, old in self._globals.values() if slot.read() is not old]
        slots += [slot for slot, _ in self._snapshot.changes() if not is_own_generator(slot.container)]
        return [slot.key if isinstance(slot.key, str) else "" for slot in slots]

    def rewind_generators(self) -> None:
        for slot, state in self._generators:
            slot.write(state)

    def restore(self) -> None:
        self._snapshot.restore()
        for slot, old in self._globals.values():
            if slot.read() is not old:
                slot.write(old)
        for backup in self._backups:
            backup.restore()


@contextlib.contextmanager
def isolated(function: Any, objects: Any) -> Iterator[State]:
    with (
        neutral_context(own_hooks=False),
        torch.autograd.set_detect_anomaly(False),
        warnings.catch_warnings(),
        observing(Quiet()),
    ):
        warnings.simplefilter("ignore")
        state = State(function, objects)
        try:
            yield state
        finally:
            state.restore()
            # A report outlives this, and must not keep the user's tensors alive.
            vars(state).clear()
