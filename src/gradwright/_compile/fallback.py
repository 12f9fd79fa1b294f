"""`gw.compile` itself, or on a torch that it can't work with, a stand-in that leaves everything as it is."""

import functools
from typing import Any

import torch

from .._findings.finding import Finding
from .._pickles import pickled
from .._support import TorchChanged, changes_explained, require_torch, warn_of_change


class _Uncompiled:
    """Stands where an `Op` would, and runs the Function."""

    _function: Any
    _stands_for_function = True
    backend, source = "eager", ""

    def __init__(self, function: Any) -> None:
        vars(self)["_function"] = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function.apply(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        return (self._function,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled(self, self._function, "auto")


def _as_it_is(reason: Finding, function: Any = None, *, backend: str = "auto") -> Any:
    if backend != "auto":
        raise TorchChanged(reason)
    if function is None:
        return functools.partial(_as_it_is, reason)
    warn_of_change(reason, stacklevel=2)
    is_function = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    return _Uncompiled(function) if is_function else function


try:
    with changes_explained():
        from .compile import compile as compile
    require_torch("compile")
except TorchChanged as error:
    compile = functools.partial(_as_it_is, error.findings[0])
