"""Runs the rules beside real calls of Functions, and changes nothing about those calls."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .._findings.errors import drop_own_frame
from .._findings.finding import Finding
from .._objects.functions import backward_of
from .._torch_private import functions as private
from .._torch_private.functions import defines_setup_context
from . import (
    gradient_count,
    gradient_overwritten,
    gradient_shape,
    input_on_ctx,
    never_runs,
    output_on_ctx,
    saved_overwritten,
    undeclared_write,
)
from .call import ForwardCall, as_tuple
from .recorder import Recorder
from .redrawn import Draws, Redraws, random_state
from .shared_state import SharedState
from .writes import Writes

__all__ = ["ForwardCall", "Listener", "observing"]


class Listener(Protocol):
    def wants(self, function: type) -> bool:
        """Asked at each `apply`, in any thread. An unwanted call only has its gradients counted and measured."""

    def found(self, finding: Finding) -> None:
        """Called each time that a rule is broken, before PyTorch raises any error of its own."""

    def forward_ended(self, call: ForwardCall) -> None:
        """After forward and `setup_context` of a wanted call, whether or not it is in a graph."""

    def guarded(self) -> AbstractContextManager[None]:
        """Surrounds all our own work and none of the user's. It may swallow exceptions."""


@dataclass(frozen=True)
class _Record:
    """What the backward of a wanted call must know of its forward. It holds no tensor."""

    is_tensor: tuple[bool, ...]
    lent: frozenset[int]
    shared: dict[str, Hashable]
    draws: Draws | None


class _Observer:
    def __init__(self, listener: Listener, also: type | None, recorder: Recorder | None) -> None:
        self.listener, self._also, self.recorder = listener, also, recorder
        self.records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._states: dict[type, SharedState] = {}

    def concerns(self, function: type) -> bool:
        return function is self._also or function.__module__.partition(".")[0] not in ("torch", "gradwright")

    def state(self, function: type) -> SharedState:
        if function not in self._states:
            # A program may define a Function in each step. They must not pile up here.
            if len(self._states) >= 256:
                self._states.pop(next(iter(self._states)))
            self._states[function] = SharedState(function)
        return self._states[function]

    def tell(self, *findings: Iterable[Finding]) -> None:
        for group in findings:
            for finding in group:
                self.listener.found(finding)


class _Forward:
    """Stands in for `forward` and `setup_context` in one call."""

    def __init__(self, observer: _Observer, ctx: Any) -> None:
        self._observer, self._ctx, self._function = observer, ctx, private.function_behind(ctx)
        self._two_steps = defines_setup_context(self._function)
        self._args: tuple[Any, ...] = ()
        self._writes: Writes | None = None

    def forward(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded = self._observer.listener.guarded
        with guarded():
            self._args = (*(args if self._two_steps else args[1:]), *kwargs.values())
            self._before = self._observer.state(self._function).snapshot()
            self._random = random_state()
            self._writes = Writes(real, undeclared_write.watched(self._function, self._args), guarded)
        if self._writes is not None:
            self._writes.start()
        try:
            result = real(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if self._writes is not None:
                self._writes.stop()
        if self._two_steps:
            private.next_setup_context.arm(self._function, functools.partial(functools.partial, self.setup_context))
        else:
            self._ended(result)
        return result

    def setup_context(self, real: Any, ctx: Any, inputs: Any, output: Any) -> Any:
        try:
            result = real(ctx, inputs, output)
        except BaseException as error:
            drop_own_frame(error)
            raise
        self._ended(output)
        return result

    def _ended(self, result: Any) -> None:
        observer, ctx = self._observer, self._ctx
        with observer.listener.guarded():
            if self._writes is None:
                return
            call = ForwardCall(self._function, self._args, ctx, as_tuple(result), self._writes.last_line)
            shared = observer.state(self._function).forward_ended(self._before)
            if private.is_recording(ctx):
                is_tensor = tuple(isinstance(arg, torch.Tensor) for arg in call.args)
                lent = frozenset(id(arg) for arg in call.args if not isinstance(arg, torch.Tensor))
                draws = Draws(self._random, random_state())
                observer.records[ctx] = _Record(is_tensor, lent, shared, draws if draws.before != draws.after else None)
                observer.tell(
                    never_runs.judge(call),
                    undeclared_write.judge(call, self._writes.found()),
                    output_on_ctx.judge(call),
                    input_on_ctx.judge(call),
                )
            observer.listener.forward_ended(call)


class _Backward:
    """The rules for the backward of a wanted call."""

    def __init__(self, observer: _Observer, ctx: Any, record: _Record, grads: tuple[Any, ...]) -> None:
        self._observer, self._function = observer, private.function_behind(ctx)
        self._incoming = gradient_overwritten.watched(self._function, grads)
        watched = self._incoming | saved_overwritten.watched(ctx, record.lent)
        if private.clears_saved_tensors(self._function):
            watched = self._incoming
        self._redraws = record.draws and Redraws(self._function, record.draws)
        also = self._redraws.sees if self._redraws else None
        self.writes = Writes(backward_of(self._function), watched, observer.listener.guarded, also)
        self._replaced = observer.state(self._function).replaced(record.shared)

    def ended(self) -> None:
        function, written = self._function, self.writes.found()
        self._observer.tell(
            self._observer.state(function).judge(function, self._replaced),
            self._redraws.judge() if self._redraws else (),
            gradient_overwritten.judge(function, {n: at for n, at in written.items() if n in self._incoming}),
            saved_overwritten.judge(function, {n: at for n, at in written.items() if n not in self._incoming}),
        )


_observers: list[_Observer] = []
_lock = threading.Lock()
_undo: list[Callable[[], None]] = []


def _innermost(ctx: Any) -> _Observer | None:
    """Only one listens, so that the faults which `check` provokes don't reach a doctor around it."""
    observer = next(reversed(_observers), None)
    return observer if observer is not None and observer.concerns(private.function_behind(ctx)) else None


def _recording(observer: _Observer, ctx: Any, inner: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `forward`, around the stand-in `inner` if there is one."""
    assert observer.recorder is not None
    call = None
    with observer.listener.guarded():
        given = args if defines_setup_context(private.function_behind(ctx)) else args[1:]
        call = observer.recorder.begins(ctx, (*given, *kwargs.values()))
    try:
        result = real(*args, **kwargs) if inner is None else inner(real, *args, **kwargs)
    except BaseException as error:
        drop_own_frame(error)
        raise
    if call is not None:
        with observer.listener.guarded():
            observer.recorder.ended(call)
    return result


def _new_ctx(ctx: Any) -> None:
    observer = next(reversed(_observers), None)
    if observer is None or not private.is_plain_eager():
        return
    function = private.function_behind(ctx)
    is_wanted = observer.concerns(function) and observer.listener.wants(function)
    is_recorded = observer.recorder is not None and observer.recorder.wants(function)
    if is_wanted or is_recorded:
        with observer.listener.guarded():
            stand_in: Any = _Forward(observer, ctx).forward if is_wanted else None
            stand_in = functools.partial(_recording, observer, ctx, stand_in) if is_recorded else stand_in
            private.next_forward.arm(function, functools.partial(functools.partial, stand_in))


def _wrap_backward(real: Any, boxed: bool) -> Any:
    def backward(ctx: Any, *grads: Any) -> Any:
        observer = _innermost(ctx)
        record = rules = None
        if observer is not None and not private.is_plain_eager():
            observer = None
        if observer is not None and (record := observer.records.get(ctx)) is not None:
            with observer.listener.guarded():
                # Gradients come boxed so that backward can free them early, which holding them would prevent.
                rules = _Backward(observer, ctx, record, () if boxed else grads)
        if rules is not None:
            rules.writes.start()
        try:
            result = real(ctx, *grads)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            if observer is not None and rules is not None:
                rules.writes.stop()
                with observer.listener.guarded():
                    rules.ended()
        if observer is not None:
            with observer.listener.guarded():
                function, values = private.function_behind(ctx), as_tuple(result)
                line = rules.writes.last_line if rules else None
                is_tensor = record.is_tensor if record else None
                miscounted = list(gradient_count.judge(function, ctx, values, is_tensor, line))
                observer.tell(miscounted or gradient_shape.judge(function, ctx, values, line))
        return result

    private.never_compile(backward.__code__, nor_callees=False)
    return backward


# Skipping a frame's callees switches the compiler off inside it, which would hide it from `is_plain_eager`.
private.never_compile(_innermost.__code__, nor_callees=True)
for _hook in (_new_ctx, drop_own_frame, private.is_plain_eager):
    private.never_compile(_hook.__code__, nor_callees=False)


@contextlib.contextmanager
def observing(listener: Listener, *, also: type | None = None, recorder: Recorder | None = None) -> Iterator[None]:
    """Tell `listener` about the calls of every Function but PyTorch's own, and about `also` even if it is one."""
    observer = _Observer(listener, also, recorder)
    with _lock:
        if not _observers:
            _undo.append(private.hook_calls(_new_ctx, _wrap_backward))
        _observers.append(observer)
    try:
        yield
    finally:
        with _lock:
            _observers.remove(observer)
            if not _observers:
                _undo.pop()()
