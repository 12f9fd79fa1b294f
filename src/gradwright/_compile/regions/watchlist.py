"""Tells, on every call of a region, whether all that its recording has read is still as it was.

A model has thousands of such reads. Most come down to an entry of a dict, and those are compared in one pass of C code.
"""

import collections
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..._capture.signature import is_plain, template_key
from ..._capture.world import Read
from ..._objects.functions import is_library
from ..._objects.state import MISSING
from ..._torch_private.apply import function_of
from ..._torch_private.modules import TABLES
from ..matcher import Tests, is_compared_by_identity

_CONTAINERS = (dict, collections.OrderedDict, list, set, tuple)
_PLAIN_LOOKUPS = (object.__getattribute__, types.SimpleNamespace.__getattribute__, types.ModuleType.__getattribute__)


class _Column:
    """Pairs of arguments for `read`, and what it must return for each."""

    def __init__(self, read: Callable[..., Any]) -> None:
        self.read, self.seen = read, set[tuple[int, Any]]()
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, owner: Any, key: Any) -> None:
        if (id(owner), key) not in self.seen:
            self.seen.add((id(owner), key))
            self.owners.append(owner)
            self.keys.append(key)
            self.values.append(self.read(owner, key, MISSING))

    def now(self) -> Iterator[Any]:
        return map(self.read, self.owners, self.keys, itertools.repeat(MISSING))

    def changes(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The owner, key, old value and new value of each. An equal number or string is no change."""
        if any(map(operator.is_not, self.now(), self.values)):
            for index, (old, new) in enumerate(zip(self.values, self.now(), strict=True)):
                if old is not new and is_plain(old) and template_key(old) == template_key(new):
                    self.values[index] = new
                elif old is not new and not (function_of(old) and function_of(old) is function_of(new)):
                    yield self.owners[index], self.keys[index], old, new


class Watchlist:
    def __init__(self, reads: Iterable[Read], is_state: Callable[[Any, Any], bool] = lambda table, key: False) -> None:
        """`is_state` tells the entries of dicts that the region reads anew in each call."""
        self._is_state = is_state
        self._entries, self._attributes = _Column(dict.get), _Column(getattr)
        # The dicts and lists that were read, the keys or items of those that have any, and the others.
        self._seen: set[int] = set()
        self._containers: list[Any] = []
        self._empty: list[Any] = []
        self._tests = Tests((), (), ())
        for read in reads:
            self._read(read)
        self._contents = list(map(list, self._containers))
        self._rest = self._tests.build(()) if self._tests.tests else lambda args: ()
        del self._is_state, self._tests

    def changes(self) -> list[tuple[Any, Any, Any, Any]]:
        """The entries of dicts that have changed, as far as they tell."""
        return list(self._entries.changes())

    def holds(self) -> bool:
        if any(self._entries.changes()) or any(self._attributes.changes()) or any(self._empty):
            return False
        for container, items in zip(self._containers, self._contents, strict=True):
            if len(container) != len(items) or (
                any(map(operator.is_not, container, items)) and self._differ(container, items)
            ):
                return False
        try:
            return self._rest(()) is not None
        except Exception:
            return False

    @staticmethod
    def _differ(container: Any, items: list[Any]) -> bool:
        return any(
            a is not b and not (is_plain(a) and template_key(a) == template_key(b))
            for a, b in zip(container, items, strict=True)
        )

    def _read(self, read: Read) -> None:
        if not read.is_global and type(read.owner) in _CONTAINERS and read.name and callable(read.value):
            # One of its methods, which may read any item.
            return self._value(read.owner)
        if read.is_global:
            if self._is_state(read.owner, read.name):
                return
            self._entries.add(read.owner, read.name)
        elif not (read.name and self._look_up(read)):
            return self._tests.read(self._tests.constant(read.owner), read)
        self._value(read.value.__func__ if type(read.value) is types.MethodType else read.value)

    def _look_up(self, read: Read) -> bool:
        """Watches the places that decide an attribute. False if code has a say in it."""
        owner, name, value = read.owner, read.name, read.value
        if isinstance(owner, type) or name == "__dict__":
            # A class method is a new object each time.
            if is_stable := getattr(owner, name, MISSING) is value:
                self._attributes.add(owner, name)
            return is_stable
        kind: Any = type(owner)
        if kind.__getattribute__ not in _PLAIN_LOOKUPS or type(getattr(owner, "__dict__", None)) is not dict:
            return False
        own, member = vars(owner), getattr(kind, name, MISSING)
        if hasattr(type(member), "__set__") or getattr(kind, name, MISSING) is not member:
            return False
        tables = [own]
        if name not in own and member is MISSING and hasattr(kind, "__getattr__"):
            if kind.__getattr__ is not torch.nn.Module.__getattr__ or not all(
                type(own.get(t)) in (dict, collections.OrderedDict) for t in TABLES
            ):
                return False
            tables += [own[table] for table in TABLES]
        home = next((table for table in tables if name in table), None)
        is_method = type(value) is types.MethodType and value.__self__ is owner and value.__func__ is member
        if not (home[name] is value if home is not None else member is value or is_method):
            return False
        self._attributes.add(owner, "__class__")
        self._attributes.add(owner, "__dict__")
        if home is not own and not (is_library(kind.__module__) and member is MISSING):
            self._attributes.add(kind, name)
        for table, label in zip(tables, (None, *TABLES), strict=False):
            if table is home or home is None or table is own:
                self._entries.add(table, name)
                if label:
                    self._entries.add(own, label)
        return True

    def _value(self, value: Any) -> None:
        """Watches what can change inside an object that is known to be the same."""
        kind = type(value)
        if is_plain(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if kind in (dict, collections.OrderedDict, list):
            (self._containers if value else self._empty).append(value)
        if kind in (dict, collections.OrderedDict):
            for key in (key for key in value if not self._is_state(value, key)):
                self._entries.add(value, key)
                self._value(value[key])
        elif kind is list or issubclass(kind, tuple):
            for item in value:
                self._value(item)
        elif kind is types.FunctionType:
            for part in (
                ()
                if is_library(value.__globals__.get("__name__", ""))
                else ("__code__", "__defaults__", "__kwdefaults__")
            ):
                self._attributes.add(value, part)
                self._value(getattr(value, part))
        elif inspect.ismethoddescriptor(value) or kind is types.BuiltinMethodType:
            self._value(owner if type(owner := getattr(value, "__self__", None)) in _CONTAINERS else None)
        elif isinstance(value, Mapping) and not isinstance(value, dict) and hasattr(value, "__dict__"):
            # It keeps its items in its attributes.
            self._value(vars(value))
        elif not is_compared_by_identity(value):
            self._tests.fits(self._tests.constant(value), value)
