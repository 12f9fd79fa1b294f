"""The private APIs that let us take over the calls of every Function's `apply`, one thread at a time."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from .functions import never_compile
from .modes import eval_frame_callback

# Up to torch 2.13, `Function.apply` is Python that calls its base class. Later it is C, which nothing can get behind.
INTERCEPTS_ALIASES = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_APPLY_OWNER: Any = torch.autograd.function._SingleLevelFunction if INTERCEPTS_ALIASES else torch.autograd.Function
_C_APPLY: Any = vars(torch._C._FunctionBase)["apply"]

# Called as `handler(real_apply, cls, args, kwargs)`.
ApplyHandler: TypeAlias = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class _Route(threading.local):
    handler: ApplyHandler | None = None


_route = _Route()


class RoutedApply:
    """Stands for the C `apply` of one Function, and equals it. A call goes to the thread's handler, if it has one."""

    __slots__ = ("__self__", "real")
    __name__ = "apply"

    def __init__(self, function: Any) -> None:
        self.__self__, self.real = function, _C_APPLY.__get__(None, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__self__.apply(*args, **kwargs)
        handler = _route.handler
        if handler is None or eval_frame_callback():
            return self.real(*args, **kwargs)
        return handler(self.real, self.__self__, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(self.real == (other.real if type(other) is RoutedApply else other))

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, "apply")


# After a graph break, torch.compile would take this for a frame of the model, and call a subclass's `apply` again.
never_compile(RoutedApply.__call__.__code__, nor_callees=False)
never_compile(RoutedApply.__init__.__code__, nor_callees=False)


class _ApplyPatch:
    """The descriptor that stands in for every Function's `apply` while any thread has a handler."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._previous: Any = None

    def __get__(self, instance: Any, function: Any) -> RoutedApply:
        return RoutedApply(function)

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._previous = vars(_APPLY_OWNER).get("apply")
                _APPLY_OWNER.apply = self

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._previous is None:
                del _APPLY_OWNER.apply
            elif self._users == 0:
                _APPLY_OWNER.apply = self._previous


never_compile(_ApplyPatch.__get__.__code__, nor_callees=False)
_apply_patch = _ApplyPatch()


def function_of(callee: Any) -> Any:
    """The Function whose own `apply` this is, or None."""
    owner = callee.__self__ if type(callee) in (types.MethodType, types.BuiltinMethodType, RoutedApply) else None
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and callee.__name__ == "apply"):
        return None
    inner = getattr(callee, "__func__", None)
    return owner if inner is None or inner.__module__ == "torch.autograd.function" else None


def stock_apply(function: Any) -> Any:
    """`function.apply`, past any `apply` that the class defines for itself."""
    return vars(torch.autograd.Function)["apply"].__get__(None, function)


@contextlib.contextmanager
def intercept_apply(handler: ApplyHandler | None) -> Iterator[None]:
    """Send this thread's calls of any Function's `apply` to `handler`, or with None to no handler at all.

    With INTERCEPTS_ALIASES, that includes calls through an earlier `spike = Spike.apply`.
    """
    previous = _route.handler
    if handler is not None:
        _apply_patch.acquire()
    try:
        _route.handler = handler
        yield
    finally:
        _route.handler = previous
        if handler is not None:
            _apply_patch.release()


def is_intercepting() -> bool:
    return _route.handler is not None
