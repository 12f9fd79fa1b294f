"""Keeps a check from leaving a trace on the user's arguments, Function and settings."""

import contextlib
import dis
import functools
import inspect
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._contract.observe import ForwardCall, observing
from .._findings.codes import USAGE
from .._findings.errors import GradwrightError
from .._findings.finding import Finding
from .._objects.functions import is_library
from .._objects.state import Slot, Snapshot, TensorBackup, is_own_generator, neutral_context
from .._objects.trees import leaves
from .surroundings import Surroundings, is_initialised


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


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")))
    inner = (_globals_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(own).union(*inner)


class State:
    """What a Function could change: its classes, the objects passed to it, and the globals that their code names."""

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self._snapshot = Snapshot().add(*(leaf for leaf in leaves(args) if not isinstance(leaf, torch.Tensor)))
        self._globals: dict[tuple[int, str], tuple[Slot, Any]] = {}
        stock = torch.autograd.Function.__mro__
        classes = [cls for cls in function.__mro__ if cls not in stock and cls is not torch.nn.Module]
        passed = [value for value in self._snapshot.objects() if type(value) is types.FunctionType]
        self._follow([*classes, *(value for value in passed if not is_library(value.__module__ or ""))])
        self.surroundings = Surroundings()
        self.surroundings.add(self._snapshot.objects())
        # The tensors among the arguments are copied, so they are in the surroundings only if something else holds them.
        self._snapshot.add(args)
        if any(map(torch.nn.parameter.is_lazy, self._snapshot.tensors)):
            # Its first run could not be undone.
            message = f"{function.__name__} can reach a lazy module that has no weights yet"
            raise GradwrightError(USAGE(message, help="Run that module once before the check."))
        self._backups = [TensorBackup(tensor) for tensor in self._snapshot.tensors if is_initialised(tensor)]
        generators = [Slot(value) for value in self._snapshot.objects() if is_own_generator(value)]
        self._generators = [(slot, slot.read()) for slot in generators]

    def _follow(self, pending: list[Any]) -> None:
        """Take in these classes and functions, and what they name. Code in other modules is not followed."""
        seen: set[int] = set()
        modules = {item.__module__ for item in pending}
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
            pending += [Slot(cell).read() for cell in item.__closure__ or ()]
            for name in _globals_in(item.__code__):
                slot = Slot(item.__globals__, name)
                self._globals[slot.identity] = slot, slot.read()
                pending.append(slot.read())

    def adopt(self, tensors: list[torch.Tensor]) -> None:
        """Add tensors that the Function was seen to reach."""
        self._backups += [TensorBackup(tensor) for tensor in tensors if tensor not in self._snapshot]
        self._snapshot.add(*tensors)
        self.surroundings.add(tensors)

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
        self.surroundings.reset()


@contextlib.contextmanager
def isolated(function: Any, args: tuple[Any, ...]) -> Iterator[State]:
    with (
        neutral_context(own_hooks=False),
        torch.autograd.set_detect_anomaly(False),
        warnings.catch_warnings(),
        observing(Quiet()),
    ):
        warnings.simplefilter("ignore")
        state = State(function, args)
        try:
            yield state
        finally:
            state.restore()
            # A report outlives this, and must not keep the user's tensors alive.
            vars(state).clear()
