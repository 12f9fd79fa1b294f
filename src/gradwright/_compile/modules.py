"""A compiled module: a second face of the original.

It has the original's own `__dict__`, so the two can't drift apart in parameters, modes, hooks or plain attributes. Its
class derives from the original's, which keeps `isinstance`, indexing and the model's other methods.
"""

import copy
import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .router import Router


class _Compiled:
    """Comes first among the bases. Each compiled module has a class of its own."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Keeps the model's own hook from running, which might enter our class in a registry."""


def compile_module(original: torch.nn.Module, backend: str) -> torch.nn.Module:
    base: Any = type(original)
    router = Router(original, backend)

    def is_twin(module: Any) -> bool:
        """False for another instance of the class, as DataParallel makes."""
        return module.__dict__ is original.__dict__

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return base.__call__(self, *args, **kwargs)
        if is_twin(self):
            return router.run(original, *args, **kwargs)
        return router.run(base.__call__, self, *args, **kwargs)

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return base.forward(self, *args, **kwargs)
        return router.run(base.forward, original if is_twin(self) else self, *args, **kwargs)

    def plain(self: Any) -> Any:
        return original if is_twin(self) else _with_state_of(self, base)

    vars(forward)["_gradwright_original"] = base.forward
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": __call__,
        "forward": forward,
        "__reduce_ex__": lambda self, protocol: (compile_module, (plain(self), backend)),
        "__copy__": lambda self: compile_module(copy.copy(plain(self)), backend),
        "__deepcopy__": lambda self, memo: compile_module(copy.deepcopy(plain(self), memo), backend),
        "_gradwright_original": property(plain),
        "compiled_functions": property(lambda self: dict(router.ops)),
    }
    # Past the metaclass, for the same reason as `__init_subclass__`.
    return _with_state_of(original, type.__new__(type(base), base.__name__, (_Compiled, base), members))


def _with_state_of(module: torch.nn.Module, cls: Any) -> torch.nn.Module:
    twin: torch.nn.Module = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
