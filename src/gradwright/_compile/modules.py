"""A compiled module: a twin of the original, whose calls go through a router."""

import functools
import types
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._objects.twins import twin_class, with_state_of
from .._pickles import as_call
from .router import Router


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
            return router.enter(original, args, kwargs)
        return router.run(base.__call__, self, *args, **kwargs)

    @functools.wraps(base.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return base.forward(self, *args, **kwargs)
        if is_twin(self):
            return router.enter(types.MethodType(base.forward, original), args, kwargs)
        return router.run(base.forward, self, *args, **kwargs)

    def __repr__(self: Any) -> str:
        return f"{base.__repr__(self)}{router.description()}"

    def recipe(module: torch.nn.Module) -> tuple[Any, ...]:
        return as_call("compile", module, backend=backend)

    vars(forward)["_gradwright_original"] = base.forward
    ops = property(lambda self: dict(router.ops))
    own = {"__call__": __call__, "forward": forward, "__repr__": __repr__, "compiled_functions": ops}
    return with_state_of(original, twin_class(base, original, recipe, "_gradwright_original", **own))
