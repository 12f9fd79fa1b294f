"""What code that runs as it is may have read, as when `map` calls a lambda or `bool` calls a `__bool__`.

The interpreter logs the reads that it makes itself. For the rest we log all that could be read, and note that the
identity of each object involved may matter.
"""

import contextlib
import contextvars
import functools
import gc
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._objects.functions import in_torch, is_library, names_in
from .._objects.state import MISSING
from .._objects.state.slots import content
from .._objects.trees import leaves
from .._torch_private.modules import TABLES
from .signature import is_plain
from .symbols import Symbolic
from .world import World

# These read nothing, or only what the interpreter logs.
_HARMLESS = (getattr, setattr, delattr, callable, issubclass, slice, functools.partial)
# These take the items out of a container, and don't look at them.
_ITERATING = (iter, next, list, tuple, len, zip, enumerate, reversed, itertools.chain)
_ITERATION = ("__iter__", "__next__", "__len__", "__getitem__", "__reversed__")
_STORING = ("append", "appendleft", "insert")
_COMPARING = ("index", "count", "remove", "sort", "__contains__")
# These use an object as a key at most.
_ONLY_COMPARING = (id, hash, weakref.ref, operator.contains)
_BY_KEY = ("get", "add", "discard", "setdefault", "pop")
_AS_KEY = ("__hash__", "__eq__", "__index__", "__contains__", "__iter__", "__getitem__")
_NEVER_IMPLICIT = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__", "__dict__")
_CONTAINER_HOMES = ("builtins", "itertools", "collections", "functools", "operator", "weakref")


class TooMuchReached(Exception):
    """More objects could be read than the world's `search_limit` allows."""


def note_call(world: World, function: Any, args: Sequence[Any]) -> None:
    """`function` is about to run on `args`, unseen."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_container_method = type(function) is types.BuiltinMethodType and isinstance(owner, Iterable)
    if function in _HARMLESS or (is_container_method and name in _STORING):
        return
    if type(owner) is contextvars.ContextVar:
        world.ask(functools.partial(owner.get, MISSING), owner.get(MISSING))
    elif function is bool:
        _through_methods(world, args, ("__bool__", "__len__"))
    elif function in _ITERATING:
        _through_methods(world, args, _ITERATION)
    elif function in (operator.getitem, operator.setitem, operator.delitem):
        _through_methods(world, args[:1], (f"__{name}__", "__missing__"))
        world.pinned.update({id(item): item for item in leaves(args[1:2])})
        _through_methods(world, leaves(args[1:2]), _AS_KEY)
    elif _uses_as_keys(function, args):
        items = leaves([list(arg) if type(arg) in (set, frozenset) else arg for arg in args])
        world.pinned.update({id(item): item for item in items})
        _through_methods(world, items, _AS_KEY)
    elif type(function) is types.FunctionType and in_torch(function.__code__):
        # Such as `Module.modules`, which only reads the attributes that it names.
        _Search(world).run([*args, function], whole=False)
    else:
        _Search(world).run([*args, *([] if is_container_method and name not in _COMPARING else [function])])


def _uses_as_keys(function: Any, args: Sequence[Any]) -> bool:
    if type(function) is types.BuiltinMethodType and type(function.__self__) in (dict, set):
        return function.__name__ in _BY_KEY
    return function in _ONLY_COMPARING and not any(hasattr(type(arg), "__next__") for arg in args)


def _through_methods(world: World, values: Sequence[Any], names: Sequence[str]) -> None:
    for value in values:
        methods = [getattr(type(value), name, None) for name in names]
        if not _is_opaque(value) and types.FunctionType in map(type, methods):
            _Search(world, names).run([value], whole=False)


def _is_opaque(value: Any) -> bool:
    return is_plain(value) or issubclass(type(value), torch.Tensor | Symbolic | torch.Size)


def _is_dynamic(function: Any) -> bool:
    """Whether the user's `function` may read attributes that its code doesn't name."""
    if type(function) is not types.FunctionType or is_library(function.__globals__.get("__name__", "")):
        return False
    return not {"getattr", "vars", "attrgetter", "format"}.isdisjoint(names_in(function.__code__))


class _Search:
    """Follows the attributes that reachable code names, starting from `names`.

    A `whole` root goes to C code, which may read any attribute of it. So may code that calls `getattr`.
    """

    def __init__(self, world: World, names: Sequence[str] = ()) -> None:
        self.world, self.names = world, set(names)
        self.seen: set[tuple[int, bool]] = set()
        # Each object with attributes, and those of its names that have not been looked up.
        self.owners: list[tuple[Any, set[str]]] = []
        # Each value, and whether all of it may be read.
        self.pending: list[tuple[Any, bool]] = []

    def run(self, roots: Sequence[Any], whole: bool = True) -> None:
        self._follow(roots, whole)
        while self.pending:
            while self.pending:
                value, whole = self.pending.pop()
                if not (value is MISSING or _is_opaque(value) or (id(value), whole) in self.seen):
                    self.seen.add((id(value), whole))
                    self.world.pinned[id(value)] = value
                    self._visit(value, whole)
            if len(self.seen) > self.world.search_limit:
                raise TooMuchReached
            for owner, unasked in self.owners:
                found = unasked & self.names
                self._follow([self._attribute(owner, name) for name in sorted(found)], whole=False)
                unasked -= found

    def _follow(self, values: Iterable[Any], whole: bool) -> None:
        self.pending += [(value, whole) for value in values]

    def _visit(self, value: Any, whole: bool) -> None:
        kind, world = type(value), self.world
        if kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            dynamic = _is_dynamic(value.__func__)
            self._follow([value.__func__, value.__self__], whole=dynamic)
        elif kind is types.CellType:
            held = content(value)
            self._follow([world.read(value, "", held) if value in world else held], whole)
        elif issubclass(kind, type | types.ModuleType):
            home = value.__name__ if issubclass(kind, types.ModuleType) else str(value.__module__)
            self.owners += [] if is_library(home) else [(value, _attribute_names(value))]
        elif kind.__module__ not in _CONTAINER_HOMES:
            self._instance(value, whole)
        elif kind is types.GeneratorType:
            world.waiting.setdefault(id(value), []).append(lambda item: self.run([item], whole))
        elif kind not in (types.CodeType, types.FrameType):
            self._follow(gc.get_referents(value), whole)

    def _instance(self, value: Any, whole: bool) -> None:
        kind = type(value)
        self.owners.append((value, _attribute_names(value)))
        if issubclass(kind, tuple | list | dict):
            self._follow(dict.values(value) if issubclass(kind, dict) else value, whole)
        if whole:
            names = set(getattr(value, "__dict__", ()))
            for name, member in (item for cls in kind.__mro__[:-1] for item in vars(cls).items()):
                is_special = name.startswith("__") and type(member) is types.FunctionType
                if (is_special and name not in _NEVER_IMPLICIT) or type(member) is types.MemberDescriptorType:
                    names.add(name)
            self._follow([self._attribute(value, name) for name in sorted(names)], whole=True)

    def _function(self, function: types.FunctionType) -> None:
        scope, names = function.__globals__, set(names_in(function.__code__))
        home = scope.get("__name__", "")
        if home.partition(".")[0] == "gradwright":
            return
        self.names |= names
        found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if not is_library(home):
            self.owners.append((function, _attribute_names(function)))
            found += [self.world.read(scope, name, scope[name], is_global=True) for name in names if name in scope]
        self._follow(found, whole=_is_dynamic(function))

    def _attribute(self, owner: Any, name: str) -> Any:
        """Runs none of the user's code."""
        member = inspect.getattr_static(owner, name, MISSING)
        if member is MISSING and isinstance(owner, torch.nn.Module):
            member = _module_member(owner, name)
        if isinstance(member, property):
            return member.fget
        binds = type(member) in (types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType)
        if member is MISSING or (hasattr(type(member), "__get__") and not binds):
            return getattr(member, "func", MISSING)
        value = getattr(owner, name, MISSING)
        return self.world.read(owner, name, value) if owner in self.world else value


def _attribute_names(owner: Any) -> set[str]:
    """All that `owner` and its classes hold. Unlike `dir`, this runs none of the user's code."""
    classes = (*type(owner).__mro__, *(owner.__mro__ if isinstance(owner, type) else ()))
    tables: list[Any] = [vars(cls) for cls in classes]
    with contextlib.suppress(AttributeError):
        tables.append(object.__getattribute__(owner, "__dict__"))
    if isinstance(owner, torch.nn.Module):
        tables += [vars(owner).get(table, ()) for table in TABLES]
    return set().union(*tables)


def _module_member(module: torch.nn.Module, name: str) -> Any:
    """A parameter, buffer or submodule."""
    try:
        return torch.nn.Module.__getattr__(module, name)
    except AttributeError:
        return MISSING
