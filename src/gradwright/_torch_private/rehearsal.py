"""Tries our hooks on a tiny Function. One that torch no longer calls would otherwise fail without a sound.

No backward runs here, because starting the engine would initialise the GPUs before the user has chosen them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import apply, autograd, functions, modes, nodes


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def _leaf() -> torch.Tensor:
    return torch.ones((), device="cpu", requires_grad=True)


def _copy() -> Any:
    return _Copy.apply(_leaf())  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _answered(owner: Any, name: str, calls: list[Any]) -> Iterator[None]:
    """This thread's calls of the function go into `calls`, and no further."""
    real, thread = getattr(owner, name), threading.get_ident()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return real(*args, **kwargs)
        calls.append(args)
        return []

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, real)


def _questions_are_answered() -> bool:
    for ask in (modes.is_observed, modes.pack_hook, modes.autocast_active, modes.forward_mode_active):
        ask()
    for ask in (functions.is_plain_eager, autograd.function_modes, autograd.in_backward, nodes.running_node):
        ask()
    return True


def _apply_is_intercepted() -> bool:
    seen: list[Any] = []
    with apply.intercept_apply(lambda real, function, args, kwargs: seen.append(function)):
        _copy()
    return seen == [_Copy]


def _forward_is_hooked() -> bool:
    seen: list[Any] = []

    def note(forward: Any) -> Any:
        seen.append(forward)
        return forward

    undo = functions.hook_calls(lambda ctx: functions.next_forward.arm(_Copy, note), lambda method, boxed: method)
    try:
        _copy()
    finally:
        undo()
    return len(seen) == 1


def _nodes_can_be_read() -> bool:
    # Hooks of the user's would hide what is saved.
    if modes.pack_hook():
        return True
    first = _copy()
    second = first * first
    ordered = autograd.sequence_number(first.grad_fn) < autograd.sequence_number(second.grad_fn)
    saved = [len(autograd.saved_by(tensor.grad_fn)) for tensor in (first, second)]
    return ordered and saved == [1, 2] and autograd.function_class(first.grad_fn) is _Copy


def _nodes_are_stamped() -> bool:
    calls: list[Any] = []
    with _answered(*autograd.STACK_FORMATTER, calls), torch.autograd.set_detect_anomaly(True, check_nan=False):
        product = _leaf() * 2
    return bool(calls) and autograd.stack_of(product.grad_fn) == []


def _backward_is_seen() -> bool:
    calls: list[Any] = []
    with _answered(*autograd.ENGINE_CALL, calls):
        torch.autograd.backward(_leaf() * 2)
    return len(calls) == 1


# With what to say if each fails.
_FOR_ALL = {_questions_are_answered: "the modes that are on can't be asked for"}
_FOR_ROUTING = {_apply_is_intercepted: "a Function's `apply` can't be taken over"}
_FOR_CALLS = {_forward_is_hooked: "a Function's forward can't be watched"}
_FOR_GRAPHS = {
    _nodes_can_be_read: "what a node has saved can't be read",
    _nodes_are_stamped: "a new node can't be given its line",
    _backward_is_seen: "a backward pass can't be watched",
}
_PARTS: dict[str, dict[Callable[[], bool], str]] = {
    "ship": _FOR_ALL | _FOR_ROUTING,
    "compile": _FOR_ALL | _FOR_ROUTING,
    "check": _FOR_ALL | _FOR_CALLS,
    "doctor": _FOR_ALL | _FOR_CALLS | _FOR_GRAPHS,
}


@functools.cache
def _failure(part: Callable[[], bool], complaint: str) -> str | None:
    try:
        with autograd.without_torch_function(), torch.inference_mode(False), torch.enable_grad():
            return None if part() else complaint
    except Exception as error:
        return f"{complaint} ({type(error).__name__}: {error})"


def failure(job: str) -> str | None:
    """What doesn't work, of what `job` relies on. Inside a trace or a transform there is no telling."""
    if autograd.is_recording():
        return None
    return next(filter(None, (_failure(*part) for part in _PARTS[job].items())), None)
