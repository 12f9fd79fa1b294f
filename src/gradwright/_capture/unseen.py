"""What code that runs as it is may have read, as when `map` calls a lambda or `bool` calls a `__bool__`.

The interpreter logs the reads that it makes itself. For the rest we log all that could be read, and note that the
identity of each object involved may matter.
"""

import contextvars
import functools
import gc
import inspect
import itertools
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._state import MISSING
from .signature import is_plain
from .symbols import Symbolic
from .world import World, cell_content, is_library, names_in

# These take the items out of a container, and don't look at them.
_ITERATING = (iter, next, list, tuple, len, zip, enumerate, reversed, itertools.chain)
_ITERATION = ("__iter__", "__next__", "__len__", "__getitem__", "__reversed__")
_STORING = ("append", "appendleft", "insert")
_COMPARING = ("index", "count", "remove", "sort", "__contains__")
_NEVER_IMPLICIT = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__", "__dict__")
_CONTAINER_HOMES = ("builtins", "itertools", "collections", "functools", "operator", "weakref")


def note_call(world: World, function: Any, args: Sequence[Any]) -> None:
    """`function` is about to run on `args`, unseen."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    is_container_method = type(function) is types.BuiltinMethodType and isinstance(owner, Iterable)
    if function in (getattr, setattr, delattr) or (is_container_method and name in _STORING):
        return
    if type(owner) is contextvars.ContextVar:
        world.ask(functools.partial(owner.get, MISSING), owner.get(MISSING))
    elif function is bool:
        _through_methods(world, args, ("__bool__", "__len__"))
    elif function in _ITERATING:
        _through_methods(world, args, _ITERATION)
    elif function in (operator.getitem, operator.setitem, operator.delitem):
        _through_methods(world, args[:1], (f"__{name}__", "__missing__"))
        _Search(world).run(args[1:2])
    else:
        _Search(world).run([*args, *([] if is_container_method and name not in _COMPARING else [function])])


def _through_methods(world: World, values: Sequence[Any], names: Sequence[str]) -> None:
    for value in values:
        methods = [getattr(type(value), name, None) for name in names]
        if not _is_opaque(value) and types.FunctionType in map(type, methods):
            _Search(world, names).run([value])


def _is_opaque(value: Any) -> bool:
    return is_plain(value) or issubclass(type(value), torch.Tensor | Symbolic | torch.Size)


class _Search:
    """Follows the attributes that reachable code names, starting from `names`. With none given, it follows all."""

    def __init__(self, world: World, names: Sequence[str] = ()) -> None:
        self.world, self.names, self.everything = world, set(names), not names
        self.seen: dict[int, Any] = {}
        # Each object with attributes, and the names that have been looked up on it.
        self.owners: list[tuple[Any, set[str]]] = []

    def run(self, roots: Sequence[Any]) -> None:
        pending = list(roots)
        while pending:
            while pending:
                value = pending.pop()
                if not (value is MISSING or _is_opaque(value) or id(value) in self.seen):
                    self.seen[id(value)] = self.world.pinned[id(value)] = value
                    pending += self._parts(value)
            for owner, done in self.owners:
                pending += [self._attribute(owner, name) for name in sorted(self.names - done)]
                done |= self.names

    def _parts(self, value: Any) -> list[Any]:
        kind, world = type(value), self.world
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            content = cell_content(value)
            return [world.read(value, "", content) if value in world and content is not MISSING else content]
        if issubclass(kind, type | types.ModuleType):
            home = value.__name__ if issubclass(kind, types.ModuleType) else str(value.__module__)
            self.owners += [] if is_library(home) else [(value, set())]
            return []
        if kind in (types.CodeType, types.FrameType, types.GeneratorType):
            return []
        if kind.__module__ in _CONTAINER_HOMES:
            return gc.get_referents(value)
        self.owners.append((value, set()))
        if self.everything:
            self.names.update(getattr(value, "__dict__", ()))
            for name, member in (item for cls in kind.__mro__[:-1] for item in vars(cls).items()):
                is_special = name.startswith("__") and type(member) is types.FunctionType
                if (is_special and name not in _NEVER_IMPLICIT) or type(member) is types.MemberDescriptorType:
                    self.names.add(name)
        return [*value] if issubclass(kind, tuple | list) else [*dict.values(value)] if issubclass(kind, dict) else []

    def _function(self, function: types.FunctionType) -> list[Any]:
        scope, names = function.__globals__, set(names_in(function.__code__))
        home = scope.get("__name__", "")
        if home.partition(".")[0] == "gradwright":
            return []
        self.names |= names
        found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if not is_library(home):
            self.owners.append((function, set()))
            found += [self.world.read(scope, name, scope[name], is_global=True) for name in names if name in scope]
        return found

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


def _module_member(module: torch.nn.Module, name: str) -> Any:
    """A parameter, buffer or submodule."""
    try:
        return torch.nn.Module.__getattr__(module, name)
    except AttributeError:
        return MISSING
