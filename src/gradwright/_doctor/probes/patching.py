"""Replacing an attribute for a while, and waiting for a module to be imported."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    missing = object()
    previous = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        # Whoever has patched it since may call ours, which must then do nothing but pass the call on.
        if vars(owner).get(name) is value:
            delattr(owner, name) if previous is missing else setattr(owner, name, previous)


class Noticed:
    """Stands in for a method, and tells `notice(instance)` each time that it is looked up on an instance.

    The caller gets the real method. So no frame of ours is in a traceback or a warning, and the class still gives the
    object that subclasses compare with in `__torch_function__`.
    """

    __slots__ = ("_method", "_notice", "name")

    def __init__(self, owner: type, name: str, notice: Callable[[Any, str], None]) -> None:
        self._method, self.name, self._notice = getattr(owner, name), name, notice

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self._method
        self._notice(instance, self.name)
        return self._method.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "__dict__") or isinstance(loader, type):
            return spec

        # Finding a module isn't importing it: libraries probe for torch with find_spec.
        def exec_module(module: types.ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then()

        loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def once_imported(name: str, then: Callable[[], None]) -> Iterator[None]:
    watcher = _ImportWatcher(name, then)
    then() if name in sys.modules else sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        if watcher in sys.meta_path:
            sys.meta_path.remove(watcher)
