"""Everything that existed before the captured call: globals, classes, config objects, the model itself.

Captured code may read it, and the reads are logged so that a compiled Function is never served stale. A Function may
not write to it, since the recording would not repeat the write. A model may, within the rule in `bookkeeping.py`.
"""

import inspect
import math
import os
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._objects.functions import is_library, names_in
from .._objects.state import MISSING, Snapshot
from .._objects.state.slots import content
from .._torch_private.apply import function_of

_IMPURE_MODULES = frozenset(("random", "_random", "secrets", "time", "datetime", "_datetime", "uuid"))
_IMPURE_MODULES |= {"posix", "nt", "io", "_io", "socket", "_socket", "_posixsubprocess"}
_TORCH_SETTERS = ("manual_seed", "set_default_", "set_rng_state", "get_rng_state")


def home_of(function: Any) -> str:
    """The module that a callable comes from. For a built-in method, that of its object."""
    owner = getattr(function, "__self__", None)
    # That is how pybind11 2 binds the functions of an extension.
    if type(owner).__name__ == "PyCapsule":
        return str(function.__module__)
    if isinstance(function, types.BuiltinFunctionType) and not isinstance(owner, types.ModuleType | None):
        return (owner if isinstance(owner, type) else type(owner)).__module__
    return str(getattr(function, "__module__", None) or getattr(function, "__objclass__", type(function)).__module__)


def is_impure(function: Any) -> bool:
    """Whether calling `function` touches a clock, a file, a global setting, or the state of a random generator."""
    home = home_of(function)
    is_setter = home.partition(".")[0] == "torch" and getattr(function, "__name__", "").startswith(_TORCH_SETTERS)
    return (
        home in _IMPURE_MODULES or home.startswith(("numpy.random", "torch.random")) or is_setter or function is input
    )


@dataclass(frozen=True)
class Read:
    """One look at the world: `owner` had `value` under `name`. It is a dict of globals, a cell or any object."""

    owner: Any
    name: str
    value: Any
    is_global: bool = False


@dataclass(frozen=True)
class _Question:
    """Makes the result of a call an attribute, which is what a read is."""

    ask: Callable[[], Any]

    @property
    def answer(self) -> Any:
        return self.ask()


class World:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.reads: dict[tuple[int, str], Read] = {}
        # Whether code ran whose reads of attributes we could not see.
        self.ran_unseen = False
        # The objects whose identity may matter. Of any other, only the attributes in `reads` do.
        self.pinned: dict[int, Any] = {}
        # The keys of `reads`, in the order of every read.
        self.log: list[tuple[int, str]] = []
        # By the `id` of a generator: what to tell of each item, which code that runs as it is will then look at.
        self.waiting: dict[int, list[Callable[[Any], None]]] = {}
        # By `id`: the containers that the recording has written to, and the new objects that it has put there.
        self.written: dict[int, Any] = {}
        self.stored: dict[int, Any] = {}
        # How many objects one call that runs unseen may be able to read.
        self.search_limit = math.inf
        # Whether imported modules and the functions of libraries are logged too. That makes many more reads.
        self.logs_imports = False
        self._scanned: dict[Any, None] = {}

    def __contains__(self, value: Any) -> bool:
        return value in self.snapshot or issubclass(type(value), type | types.ModuleType)

    def add(self, value: Any) -> Any:
        if id(value) not in self.stored:
            self.snapshot.add(value)
        return value

    def note_stored(self, value: Any) -> None:
        """What the call has made stays its own, even when it is read back from the world."""
        if value not in self:
            self.stored[id(value)] = value

    def read(self, owner: Any, name: str, value: Any, *, is_global: bool = False) -> Any:
        home = owner.get("__name__", "") if is_global else owner.__name__ if type(owner) is types.ModuleType else ""
        if isinstance(owner, type) and isinstance(value, property) and is_library(owner.__module__):
            # A lazy one is a new object each time.
            return value
        is_apply = name == "apply" and function_of(value) is not None
        is_import = bool(home) and isinstance(value, types.ModuleType)
        is_patchable = self.logs_imports and (is_import or (not is_global and inspect.isroutine(value)))
        if value is os.environ or not (is_apply or ((is_library(home) or is_import) and not is_patchable)):
            self.reads.setdefault((id(owner), name), Read(owner, name, value, is_global))
            self.log.append((id(owner), name))
        return self.add(value)

    def ask(self, question: Callable[[], Any], answer: Any) -> None:
        """Log a read of state that only a call reveals."""
        self.read(_Question(question), "answer", answer)

    def scanned_code(self) -> Iterator[types.CodeType]:
        """The code of each function that may have run unseen."""
        return (key[0].__code__ for key in self._scanned)

    def hand_out(self, generator: Any, item: Any) -> None:
        for tell in list(self.waiting.get(id(generator), ())):
            tell(item)

    def scan(self, function: types.FunctionType, owners: list[Any]) -> Any:
        """Take in all that `function` could read when it runs unseen. Returns something impure among it, or None."""
        if is_library(function.__module__ or "") and function.__globals__.get("__name__") == function.__module__:
            return None
        self.ran_unseen = True
        key = function, *map(id, owners)
        if key in self._scanned:
            return None
        self._scanned[key] = None
        self.add(function)
        self.snapshot.add_shallow(function.__globals__)
        names, scope = set(names_in(function.__code__)), function.__globals__
        pending = [self.read(scope, name, scope[name], is_global=True) for name in names if name in scope]
        for cell in function.__closure__ or ():
            pending.append(self.read(cell, "", content(cell)))
        pending += [owner for owner in owners if owner in self]
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if id(value) in seen or value is MISSING or isinstance(value, torch.Tensor):
                continue
            seen[id(value)] = value
            if function_of(value) is not None:
                continue
            if callable(value) and not isinstance(value, type) and is_impure(value):
                return value
            inner = getattr(value, "__func__", value)
            if isinstance(inner, types.FunctionType):
                if (impure := self.scan(inner, [value.__self__] if inner is not value else [])) is not None:
                    return impure
            elif hasattr(value, "__dict__"):
                if isinstance(value, type) and not is_library(value.__module__):
                    self.snapshot.add_shallow(value)
                found = {name: _static_attribute(value, name) for name in names}
                pending += [self.read(value, name, item) for name, item in found.items() if item is not MISSING]
        return None


def _static_attribute(owner: Any, name: str) -> Any:
    """An attribute that can be had without running a property or a lazy import."""
    if isinstance(owner, types.ModuleType):
        return vars(owner).get(name, MISSING)
    if name.startswith("__") or isinstance(getattr(type(owner), name, None), property):
        return MISSING
    return getattr(owner, name, MISSING)
