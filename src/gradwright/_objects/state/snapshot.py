"""Snapshots of Python state."""

import collections
import contextlib
import functools
import logging
import operator
import sys
import types
from typing import Any

import torch

from ..._torch_private.apply import function_of
from ..._torch_private.modules import script_attributes
from ..._torch_private.operators import Overload, Packet
from .slots import MISSING, Slot, content, declared_slots, has_content

_ATOMS = (int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device)
# Too much hangs off these to follow. Their own attributes can be watched with `add_shallow`.
_OPAQUE = (type, types.ModuleType, logging.Logger, Overload, Packet)


class Snapshot:
    """Shallow copies of every mutable container that can be reached from some roots."""

    def __init__(self, exclude: "Snapshot | None" = None) -> None:
        self._exclude = exclude
        self._seen: dict[int, Any] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._members: list[tuple[Slot, Any]] = []
        self.tensors: list[torch.Tensor] = []
        self._scripted: list[tuple[Any, dict[str, Any]]] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def objects(self) -> list[Any]:
        return list(self._seen.values())

    def add_shallow(self, container: Any) -> None:
        self._copies.setdefault(id(container), (container, content(container)))

    def add(self, *roots: Any) -> "Snapshot":
        pending = list(roots)
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS or value in self or (self._exclude is not None and value in self._exclude):
                continue
            self._seen[id(value)] = value
            pending += self._children(value)
        return self

    def _children(self, value: Any) -> list[Any]:
        # By the real type: symbolic values claim another.
        kind = type(value)
        if issubclass(kind, _OPAQUE):
            return []
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            return [vars(value), *self._in_slots(value)]
        if kind is types.FunctionType:
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if kind is types.MethodType:
            return [value.__self__, value.__func__]
        if kind is types.BuiltinMethodType:
            return [] if issubclass(type(value.__self__), _OPAQUE) else [value.__self__]
        if kind is memoryview:
            # One that has been released raises.
            with contextlib.suppress(ValueError):
                return [value.obj]
        if kind is getattr(sys.modules.get("numpy.random"), "Generator", None):
            return [value.bit_generator]
        children = [vars(value)] if kind.__dictoffset__ and hasattr(value, "__dict__") else []
        children += self._in_slots(value)
        if issubclass(kind, functools.partial):
            children += [value.func, value.args, value.keywords]
        if issubclass(kind, torch.nn.Module) and (attributes := script_attributes(value)):
            self._scripted.append((value, attributes))
            children += attributes.values()
        if has_content(value):
            self.add_shallow(value)
            copy = self._copies[id(value)][1]
            if kind is types.CellType:
                children.append(copy)
            elif issubclass(kind, dict):
                children += value.values()
            elif type(copy) is tuple:
                children += copy
        if issubclass(kind, tuple | frozenset):
            # A subclass doesn't get to run its own `__len__` or `__iter__`.
            children += (tuple if issubclass(kind, tuple) else frozenset).__iter__(value)
        return children

    def _in_slots(self, value: Any) -> list[Any]:
        members = [(slot, slot.read()) for slot in declared_slots(value)]
        self._members += members
        return [old for _, old in members if old is not MISSING]

    def changes(self) -> list[tuple[Slot, Any]]:
        """Each slot that has changed, with its old value."""
        found = [(slot, old) for slot, old in self._members if not _same(old, slot.read())]
        for container, old in self._copies.values():
            new = content(container)
            if isinstance(container, dict | type):
                keys = [key for key in {**old, **new} if not _same(old.get(key, MISSING), new.get(key, MISSING))]
                found += [(Slot(container, key), old.get(key, MISSING)) for key in keys]
            elif not _same_content(container, old, new):
                found.append((Slot(container), old))
        return found

    def restore(self) -> None:
        for slot, old in self.changes():
            slot.write(old)
        for container, old in self._copies.values():
            # A key that was put back has gone to the end, and a module's parameters go by this order.
            if type(container) in (dict, collections.OrderedDict) and not all(map(operator.is_, container, old)):
                for key in old:
                    container[key] = container.pop(key)
        for module, attributes in self._scripted:
            for name, value in attributes.items():
                if isinstance(value, torch.Tensor | int | float | None):
                    setattr(module, name, value)


def _same(old: Any, new: Any) -> bool:
    """While a compiled model runs, an alias of `apply` may be swapped for its equal."""
    if old is new:
        return True
    if type(old) is type(new) is staticmethod:
        return _same(old.__func__, new.__func__)
    function = function_of(old)
    return function is not None and function is function_of(new)


def _same_content(container: Any, old: Any, new: Any) -> bool:
    if isinstance(container, types.CellType):
        return _same(old, new)
    if isinstance(old, bytes):
        return bool(old == new)
    if isinstance(container, set):
        return set(map(id, old)) == set(map(id, new))
    return len(old) == len(new) and all(map(_same, old, new))
