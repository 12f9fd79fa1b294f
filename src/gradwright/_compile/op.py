"""`Op`: a Function that runs as generated code."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._backends.choice import lower, uses_cuda
from .._backends.native.host.generate import generate
from .._backends.native.libraries import loading
from .._backends.portable.plan import always_raises
from .._backends.portable.watch import watched
from .._capture.absent_gradient import answers_absent_gradient
from .._capture.ctx_outside import use_as_ctx
from .._capture.function import Captured, capture_function
from .._capture.function_recording import Request
from .._capture.signature import Hole, argument_template, fill, own_attributes, positional_arguments
from .._contract.late import has_late
from .._findings import codes
from .._findings.errors import GradwrightError, Unsupported, summary
from .._findings.finding import defined_at
from .._findings.text import neutral
from .._ir.effects import draws
from .._ir.graph import Depends, Kind, Prim, guards, walk
from .._ir.interpret import GuardFailed, choose
from .._ir.passes.aliases import overwritten_inputs
from .._ir.program import Program
from .._objects.functions import backward_of, in_torch, is_ours
from .._pickles import pickled
from .._support import change_behind, changes_explained, warn_of_change
from .._torch_private.apply import function_of, intercept_apply, is_intercepting
from .._torch_private.modes import (
    autocast_active,
    dispatch_modes,
    forward_mode_active,
    function_mode_active,
    is_tracing,
    pack_hook,
    transforms_active,
)
from .._torch_private.operators import direct_call
from .matcher import Matcher, Watch, late_watch, matcher

# A Function that needs a new recording this often, such as for a step counter, is faster as it is.
MAX_RECORDINGS = 64
# So is one whose recording has this often been left half-way, for values that take another path than the first did.
MAX_RETRIES = 64
# No recording is made while those that have served only their first call took this many seconds together.
MAX_UNREPAID_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _Entry:
    """A way to serve the calls that `match` accepts. With no `run`, that is the Function itself."""

    match: Matcher
    run: Callable[..., Any] | None = None
    backend: str = "eager"
    source: str = ""
    # Whether a call that failed half-way has changed nothing, so that the Function can take over.
    repeatable: bool = True
    retries: int = 0
    # How long the recording took, until a second call has matched it.
    unrepaid_seconds: float = 0.0
    # A checkpoint pairs the saved tensors of two runs by their order, and one of the runs may be the Function's.
    saves_alike: bool = True
    follows_autocast: bool = True
    # Has backward check that it, and what it reads, is still as it was.
    watch: Watch = lambda args: lambda output: output


class _NotRecorded(Exception):
    """Raised, before anything has run, when no program holds for the call's `requires_grad` flags."""


_EAGER = _Entry(lambda args: None)


class Op:
    """A compiled Function. Call it, or its `apply`, as you would the Function's `apply`.

    It compiles on first use, and again for arguments that it has not met or after a global that it reads has changed.
    """

    __slots__ = (
        "__weakref__",
        "_entries",
        "_function",
        "_last",
        "_lock",
        "_overrides_apply",
        "_reads_late",
        "_recordings",
        "_requested",
        "_warned",
    )
    _stands_for_function = True

    def __init__(self, function: type[torch.autograd.Function], backend: str = "auto") -> None:
        self._function, self._requested = function, backend
        self._overrides_apply = function_of(function.apply) is None
        self._entries: list[_Entry] = []
        self._last: _Entry | None = None
        self._lock = threading.RLock()
        self._recordings, self._warned = 0, False
        # Set once backward has been caught reading a value that changed after forward.
        self._reads_late = False

    @property
    def backend(self) -> str | None:
        """What served the latest call: "native", "portable" or "eager". None before the first."""
        return self._last.backend if self._last else None

    @property
    def source(self) -> str:
        """The generated code that served the latest call."""
        return self._last.source if self._last else ""

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or function_mode_active():
            return self._function.apply(*args, **kwargs)
        if self._overrides_apply:
            with intercept_apply(self._on_apply):
                return self._function.apply(*args, **kwargs)
        return self._serve(None, args, kwargs)

    __call__ = apply

    def _note_served_in_region(self, source: str) -> None:
        _set_last(self, _Entry(_EAGER.match, backend="native", source=source))

    def _on_apply(self, real: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._serve(real, args, kwargs) if function is self._function else real(*args, **kwargs)

    def _serve(self, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`real` is the `apply` that this call was taken from, if it was."""
        if kwargs:
            args = positional_arguments(self._function, args, kwargs)
        if transforms_active() or forward_mode_active() or dispatch_modes():
            return self._as_it_is(real, args)
        for entry in self._entries:
            values = entry.match(args)
            if values is not None:
                entry.unrepaid_seconds = 0.0
                break
        else:
            entry, values = self._add(args)
        run = entry.run
        if (
            run is None
            or not (entry.saves_alike or pack_hook() is None)
            or not (entry.follows_autocast or not autocast_active())
        ):
            return self._as_it_is(real, args)
        _set_last(self, entry)
        try:
            return entry.watch(args)(run(*values))
        except _NotRecorded:
            pass
        except GradwrightError as error:
            # The code for other `requires_grad` flags is made when they first come.
            if self._requested != "auto":
                raise
            entry.run = None
            self._warn_of(error)
        except (RuntimeError, IndexError, TypeError, ValueError, torch.jit.Error) as error:
            if not (entry.repeatable or isinstance(error, NotImplementedError)):
                raise
        # Eager has the user's own exception, and the paths that were not recorded.
        output = self._as_it_is(real, args)
        entry.retries += 1
        if entry.retries >= MAX_RETRIES and self._requested == "auto":
            entry.run = None
            self._warn(f"{MAX_RETRIES} calls took a path that was not recorded")
        return output

    def _as_it_is(self, real: Any, args: tuple[Any, ...]) -> Any:
        _set_last(self, _EAGER)
        if real is not None:
            return real(*args)
        if not is_intercepting():
            return self._function.apply(*args)
        # The compiled model around this Op would try again.
        with intercept_apply(None):
            return self._function.apply(*args)

    def _add(self, args: tuple[Any, ...]) -> tuple[_Entry, tuple[Any, ...]]:
        values: list[Any] = []
        template = argument_template(args, _numpy_float, values)
        on_cpu = all(value.is_cpu for value in values if isinstance(value, torch.Tensor))
        if is_tracing() or self._reads_late or (not on_cpu and (self._requested == "auto" or is_capturing())):
            return _EAGER, ()
        with self._lock:
            self._recordings += 1
            if self._requested == "auto" and not self._may_record():
                return _EAGER, ()
            start, seconds = time.monotonic(), None
            try:
                with changes_explained(), _as_refusal(self._function):
                    captured = self._capture(template, values)
                    seconds = time.monotonic() - start
                    entry = self._compile(captured, template, values)
            except GradwrightError as error:
                if error.findings[0].code == codes.EAGER_FAILS.number:
                    return _EAGER, ()
                if self._requested != "auto":
                    raise
                self._warn_of(error)
                # A Late is often new at each call, and each would be recorded again.
                self._reads_late = has_late(args)
                entry = _Entry(matcher(template, values))
            entry.unrepaid_seconds = time.monotonic() - start if seconds is None else seconds
            self._entries = [entry, *self._entries[: MAX_RECORDINGS - 1]]
        # The recording was made outside the caller's modes, which the Function may ask about.
        return (_EAGER, ()) if entry.match(args) is None else (entry, tuple(values))

    def _may_record(self) -> bool:
        """Whether one more kind of call is likely to repay its recording."""
        if self._recordings > MAX_RECORDINGS:
            self._warn(f"it has needed a recording {MAX_RECORDINGS} times, for ever new arguments or globals")
            return False
        return sum(entry.unrepaid_seconds for entry in self._entries) < MAX_UNREPAID_SECONDS

    def _warn_of(self, error: GradwrightError) -> None:
        if finding := change_behind(error):
            warn_of_change(finding, first_level_outside())
        else:
            self._warn(f"\n{error}")

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                neutral(f"gradwright runs {self._function.__name__} as it is: {reason}"),
                stacklevel=first_level_outside(),
            )

    def _capture(self, template: tuple[Any, ...], values: list[Any]) -> Captured:
        # With `setup_context`, `apply` fills in defaults. They are constants here.
        complete = positional_arguments(self._function, template, {})
        request = Request(self._function, complete, values, attributes=own_attributes(values))
        captured = capture_function(request)
        if answers_absent_gradient(request, captured):
            message, advice = "backward returns a gradient when it gets None", "Leave set_materialize_grads on."
            raise Unsupported(codes.CONSTRUCT(message, defined_at(backward_of(self._function)), help=advice))
        return captured

    def _compile(self, captured: Captured, template: tuple[Any, ...], values: list[Any]) -> _Entry:
        repeatable = not any(overwritten_inputs(p) or draws(p.forward) for p in captured.programs)
        if self._requested == "auto":
            check_general(captured, repeatable)
        entry = _Entry(matcher(template, values, captured))
        entry.backend = "portable" if self._requested == "portable" else "native"
        entry.repeatable = repeatable
        entry.saves_alike = entry.backend == "native" and captured.saves_alike
        entry.follows_autocast = entry.backend == "native" and not any(map(_assumes_dtypes, captured.programs))
        on_gpu = any(value.is_cuda for value in (*values, *captured.lifted) if isinstance(value, torch.Tensor))
        entry.run = _runner(captured, entry, values, for_cuda=on_gpu and uses_cuda(self._requested))
        entry.watch = late_watch(captured, template, values, self._changed_late)
        return entry

    def _changed_late(self) -> None:
        self._entries, self._reads_late = [], True
        name = self._function.__name__
        message = f"{name}.backward, or a value that it reads, was changed after the compiled forward ran"
        advice = "Keep what changes in a tensor and update that in place, or don't compile this Function."
        advice += " It now runs as it is."
        raise Unsupported(codes.SIDE_EFFECT(message, defined_at(backward_of(self._function)), help=advice))

    def __getattr__(self, name: str) -> Any:
        """As a class decorator, this stands where the class stood, and its methods may use the class's attributes."""
        if name in Op.__slots__:
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if hasattr(Op, name) else setattr(self._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._function, name)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        """A subclass of a decorated class derives from the Function."""
        return (self._function,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled(self, self._function, self._requested)

    def __repr__(self) -> str:
        return f"<gradwright.Op {self._function.__qualname__}>"


# Past `__setattr__`, which is too slow for every call.
_set_last = vars(Op)["_last"].__set__


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. A recording reads tensors' values, which would spoil it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def first_level_outside() -> int:
    """For a warning from the caller: the `stacklevel` of the user's own code."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and (is_ours(frame.f_code) or in_torch(frame.f_code)):
        level, frame = level + 1, frame.f_back
    return level


@contextlib.contextmanager
def _as_refusal(function: Any) -> Iterator[None]:
    """A fault of our own is one more reason why a Function can't be compiled."""
    try:
        yield
    except GradwrightError:
        raise
    except Exception as error:
        message = f"gradwright failed to compile {function.__name__} ({summary(error)})"
        raise Unsupported(codes.CONSTRUCT(message, defined_at(function.forward))) from error


def _numpy_float(leaf: Any) -> Kind | None:
    """A schedule that is computed with NumPy gives its own subclass of float."""
    return Kind.FLOAT if type(leaf) is getattr(sys.modules.get("numpy"), "float64", None) else None


def _assumes_dtypes(program: Program) -> bool:
    """Whether a guard may rest on autocast being off, as it is during a recording."""
    nodes = (*walk(program.forward), *walk(program.backward))
    return bool(program.guards) and any(isinstance(n, Prim) and n.name in ("autocast_enabled", "dtype") for n in nodes)


def check_general(captured: Captured, repeatable: bool) -> None:
    """Raises if the generated code would raise on a call that the Function itself can serve.

    A guard in a `repeatable` forward does no harm: where it fails, the Function takes over.
    """
    if all(map(always_raises, captured.programs)):
        raise Unsupported(
            codes.CONSTRUCT(
                "backward raises, perhaps for want of a value that is set later", captured.programs[0].location
            )
        )
    if where := use_as_ctx(captured.function):
        advice = "Keep such a value in a tensor that you pass to apply, and update that in place."
        raise Unsupported(codes.CONSTRUCT("this may use an output's grad_fn as its ctx", where, help=advice))
    for program in captured.programs:
        for guard in guards(program.backward) if repeatable else program.guards:
            if getattr(guard.args[0], "depends", None) is Depends.DATA:
                raise Unsupported(codes.CONSTRUCT(f"this holds for some values only: {guard.message}", guard.location))
        if lost := program.lost_in_backward if repeatable else program.lost_in_forward + program.lost_in_backward:
            advice = "Test for the case with an `if` instead."
            raise Unsupported(codes.CONSTRUCT(lost[0], program.location, help=advice))
        if program.nested_call:
            raise Unsupported(
                codes.CONSTRUCT("a Function in backward would lose its second derivative", program.nested_call)
            )


def _runner(captured: Captured, entry: _Entry, example: list[Any], *, for_cuda: bool) -> Callable[..., Any]:
    programs, lifted, outputs = captured.programs, captured.lifted, captured.output_template

    @functools.cache
    def native(program: Program) -> Callable[..., Any]:
        library = generate(program, for_cuda=for_cuda)
        entry.source = library.source
        return direct_call(loading.load(library))

    def by_flags(*values: Any) -> Any:
        try:
            program = choose(programs, values)
        except GuardFailed:
            raise _NotRecorded from None
        return native(program)(*values)

    call: Callable[..., Any]
    if entry.backend == "portable":
        from .._formats.torchscript import convert

        call, entry.source = convert.function(lower(programs, "portable", order=1))
        call = watched(call, programs)
    else:
        call = native(choose(programs, example))
        if len(programs) > 1 or programs[0].needs:
            call = by_flags
        if not lifted and type(outputs) is Hole:
            return call

    def run(*values: Any) -> Any:
        results = call(*values, *lifted)
        return fill(outputs, results if isinstance(results, tuple) else (results,))

    return run
