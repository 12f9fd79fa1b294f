"""Reaches aliases such as `spike = Spike.apply` where PyTorch doesn't let us get behind them.

From torch 2.14 such an alias is a C function. So while a compiled model runs, each one that we can find is swapped for
an equal object whose calls can be intercepted. One that we miss runs its Function as it is.
"""

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._objects.functions import is_library, named_by
from .._objects.state import Snapshot
from .._torch_private.apply import RoutedApply, function_of


class _Swap(NamedTuple):
    """One alias that has been replaced. `holder` is a dict, a list, a class or a cell."""

    holder: Any
    key: Any
    alias: Any
    routed: Any


# Models that run at the same time may share an alias, so the last of them to return puts all back.
_lock = threading.RLock()
_running: list["Aliases"] = []
_swapped: list[_Swap] = []


class Aliases:
    """The aliases in a model, in the modules that it is called with, and in the globals of the user's code."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._own: list[_Swap] = []
        self._imported = 0
        self._in_argument: dict[int, list[_Swap]] = {}

    @contextlib.contextmanager
    def intercepted(self, args: tuple[Any, ...]) -> Iterator[None]:
        with _lock:
            _running.append(self)
        try:
            with _lock:
                _swapped.extend([s for s in self._swaps(args) if _replace(s.holder, s.key, s.alias, s.routed)])
            yield
        finally:
            with _lock:
                _running.remove(self)
                while _swapped and not _running:
                    holder, key, alias, routed = _swapped.pop()
                    _replace(holder, key, routed, alias)

    def _swaps(self, args: tuple[Any, ...]) -> list[_Swap]:
        # The model may import some of its code when it first runs.
        if self._imported != len(sys.modules):
            self._imported, self._own = len(sys.modules), _find([*_user_globals(), *_holders(self._model)])
        swaps = self._own
        for arg in args:
            if isinstance(arg, torch.nn.Module):
                if id(arg) not in self._in_argument:
                    self._in_argument[id(arg)] = _find(_holders(arg))
                    weakref.finalize(arg, self._in_argument.pop, id(arg))
                swaps = swaps + self._in_argument[id(arg)]
        return swaps


def _replace(holder: Any, key: Any, old: Any, new: Any) -> bool:
    """Leaves alone what the user has assigned or deleted in the meantime."""
    try:
        if type(holder) is types.CellType:
            if found := holder.cell_contents is old:
                holder.cell_contents = new
        elif isinstance(holder, type):
            if found := vars(holder)[key] is old:
                type.__setattr__(holder, key, new)
        elif found := holder[key] is old:
            holder[key] = new
    except (LookupError, ValueError):
        return False
    return found


def _user_globals() -> list[dict[str, Any]]:
    modules = list(sys.modules.items())
    return [vars(module) for name, module in modules if type(module) is types.ModuleType and not is_library(name)]


def _holders(model: Any) -> list[Any]:
    reached = Snapshot().add(model)
    if type(model) is types.FunctionType:
        reached.add(*named_by(model))
    kinds = {kind for value in reached.objects() for kind in type(value).__mro__ if _is_users(kind)}
    # Methods have closures and globals too, and their module may not be in `sys.modules`.
    objects = reached.add(*(member for kind in kinds for member in vars(kind).values())).objects()
    return [*kinds, *objects, *(value.__globals__ for value in objects if type(value) is types.FunctionType)]


def _is_users(kind: type) -> bool:
    return not is_library(str(kind.__module__))


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if type(holder) is types.CellType:
        with contextlib.suppress(ValueError):
            return [(None, holder.cell_contents)]
    if type(holder) is list:
        return list(enumerate(holder))
    if type(holder) is dict:
        return list(holder.items())
    return list(vars(holder).items()) if issubclass(type(holder), type) and _is_users(holder) else []


def _find(holders: list[Any]) -> list[_Swap]:
    # A model that is running may have swapped some already. Two names for one alias stay one object.
    aliases = {id(swap.routed): swap.alias for swap in _swapped}
    routed = {id(swap.alias): swap.routed for swap in _swapped}
    found = []
    for holder in {id(holder): holder for holder in holders}.values():
        for key, value in _items(holder):
            alias = aliases.get(id(value), value)
            inner = alias.__func__ if type(alias) is staticmethod else alias
            if type(inner) is types.BuiltinMethodType and (function := function_of(inner)) is not None:
                stand_in = routed.setdefault(id(inner), RoutedApply(function))
                found.append(_Swap(holder, key, alias, stand_in if inner is alias else staticmethod(stand_in)))
    return found
