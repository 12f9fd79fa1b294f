"""A model's writes to the Python objects around it. `bookkeeping.py` says which of them a file can leave out."""

import collections
import types
from collections.abc import Sequence
from typing import Any

import torch

from .._findings.finding import Finding
from .._objects.members import identity, modules_of
from .._objects.state import MISSING, Slot
from .._objects.state.slots import declared_slots
from .._torch_private.modules import BARE_ATTRIBUTES
from .bookkeeping import Leftover, Write
from .function import Captured
from .python.interpreter import Interpreter
from .recorder import Recorder
from .world import World

_CONTAINERS = (dict, list, set, collections.deque, type, types.CellType)


class ModelWrites(Interpreter):
    def __init__(self, recorder: Recorder, world: World, model: Any) -> None:
        super().__init__(recorder, world)
        modules = [module for _, module in modules_of(model)]
        # By `id`: the dicts of the model's modules, through which a module may serve its attributes.
        self._tables = {id(t): m for m in modules for t in (vars(m), *vars(m).values()) if isinstance(t, dict)}
        self._served: dict[tuple[int, str], bool] = {}
        # By `id`: what must not change. That is the modules' members and hooks, and the caller's arguments.
        self.fixed = {id(value) for m in modules for name, value in vars(m).items() if name in BARE_ATTRIBUTES}
        # By the `id` of a container and a key.
        self._writes: dict[tuple[int, Any], Write] = {}
        self.left: dict[Any, Leftover] = {}
        # By `id`: each dict that is written to, and its keys as they were.
        self._orders: dict[int, tuple[dict[Any, Any], list[Any]]] = {}

    def is_followed(self, module: torch.nn.Module, name: str) -> bool:
        """Whether the recording keeps this attribute as state."""
        raise NotImplementedError

    def was_written(self, module: torch.nn.Module, name: str) -> bool:
        return (identity(module), name) in self._writes

    def module_behind(self, table: Any, key: Any) -> torch.nn.Module | None:
        module = self._tables.get(id(table))
        if module is None or type(key) is not str:
            return None
        if (id(table), key) not in self._served:
            self._served[id(table), key] = table is vars(module) or (key in table and _serves(module, table, key))
        return module if self._served[id(table), key] else None

    def may_change(self, container: Any, what: str, key: Any = MISSING) -> bool:
        owner = self._tables.get(id(container))
        if owner is None:
            is_state = False
        elif key is MISSING:
            is_state = any(self.module_behind(container, name) and self.is_followed(owner, name) for name in container)
        else:
            is_state = self.module_behind(container, key) is not None and self.is_followed(owner, key)
        is_known = issubclass(type(container), _CONTAINERS) or bool(declared_slots(container))
        if is_state or not is_known or id(container) in self.fixed:
            return super().may_change(container, what)
        if id(container) not in self.world.written and issubclass(type(container), _CONTAINERS):
            self.world.snapshot.add_shallow(container)
            self.stager.watch(container)
            self.world.written[id(container)] = container
        if isinstance(container, dict):
            self._orders.setdefault(id(container), (container, list(container)))
        write = Write(what, self.location(), self.stack())
        self._writes.setdefault((id(container), MISSING), write)
        if type(key) is str:
            self._writes.setdefault((id(container), key), write)
        return True

    def keep_changes(self, changes: list[tuple[Slot, Any]]) -> list[Slot]:
        unseen = []
        for slot, _ in changes:
            write = self._writes.get((id(slot.container), slot.key)) or self._writes.get((id(slot.container), MISSING))
            if write is None:
                unseen.append(slot)
            else:
                self.left[slot.identity] = Leftover(slot, slot.read(), write)
        return unseen

    def reorderings(self) -> list[Finding]:
        """The order of a dict is state too, and no slot holds it. This is asked before the writes are undone."""
        return [
            self._writes[key, MISSING].refusal()
            for key, (table, old) in self._orders.items()
            if [name for name in old if name in table] != list(filter(set(old).__contains__, table))
        ]

    def read_by(self, functions: Sequence[Captured]) -> list[Finding]:
        """A Function is recorded once for all its calls, and its backward runs later. So it must read none of this."""
        names = {read.name for function in functions for read in function.reads}
        watched = {key for function in functions for key in function.watched}
        # What is read from a module's `__dict__` is known by its name.
        watched -= {identity(module) for module in self._tables.values()}
        return [write.refusal() for (where, key), write in self._writes.items() if key in names or where in watched]


def _serves(module: torch.nn.Module, table: dict[str, Any], key: str) -> bool:
    """Whether `module.key` is whatever `table[key]` is, as for a buffer."""
    if hasattr(type(module), key):
        return False
    old, marker = table[key], object()
    dict.__setitem__(table, key, marker)
    try:
        return getattr(module, key, None) is marker
    except Exception:
        return False
    finally:
        dict.__setitem__(table, key, old)
