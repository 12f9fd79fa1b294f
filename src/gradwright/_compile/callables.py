"""A compiled function or method."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._pickles import pickled
from .op import Op
from .router import Router


class CompiledCallable:
    """Calls `function` with every Function in it compiled."""

    _gradwright_original: Any = None

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._gradwright_original, self._router = function, Router(function, backend)

    @property
    def compiled_functions(self) -> dict[type, Op]:
        """The `Op` of each Function that has been applied so far."""
        return dict(self._router.ops)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._gradwright_original(*args, **kwargs)
        return self._router.enter(self._gradwright_original, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and isinstance(self._gradwright_original, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __set_name__(self, owner: type, name: str) -> None:
        """In a class body, leave a plain function: torch.compile expects one of a module's `forward`."""
        original, router = self._gradwright_original, self._router
        if not isinstance(original, types.FunctionType):
            return

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            return router.run(original, *args, **kwargs)

        vars(method)["_gradwright_original"] = original
        setattr(owner, name, method)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled(self, self._gradwright_original, self._router.backend)

    def __repr__(self) -> str:
        return f"<gradwright compiled {self._gradwright_original!r}>{self._router.description()}"
