"""`gw.compile`: a Function that runs as generated code."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import _torch_private as private
from ._backends.choice import check_backend, lower
from ._backends.native import loading
from ._backends.native.generate import generate
from ._backends.portable import always_raises
from ._capture.function import Captured, capture_function
from ._capture.function_recording import Request, backward_of
from ._capture.signature import Hole, argument_template, fill, own_attributes, positional_arguments
from ._findings import codes
from ._findings.errors import GradwrightError, Unsupported
from ._findings.finding import defined_at
from ._ir.effects import draws
from ._ir.graph import Depends
from ._ir.interpret import choose
from ._ir.program import Program
from ._late import has_late
from ._matcher import Matcher, late_watch, matcher
from ._passes.aliases import overwritten_inputs
from ._torch_private import function_mode_active

# A Function that needs a new recording this often, such as for a step counter, is faster as it is.
MAX_RECORDINGS = 64


@dataclass(eq=False, slots=True)
class _Entry:
    """A way to serve the calls that `match` accepts. With no `run`, that is the Function itself."""

    match: Matcher
    run: Callable[..., Any] | None = None
    backend: str = "eager"
    source: str = ""
    # Whether a call that failed half-way has changed nothing, so that the Function can take over.
    repeatable: bool = True
    # Given the arguments and the outputs, has backward check that what it reads is still as it was.
    watch: Callable[[tuple[Any, ...], Any], Any] | None = None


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
        "_reads_late",
        "_recordings",
        "_requested",
        "_warned",
    )
    _stands_for_function = True

    def __init__(self, function: type[torch.autograd.Function], backend: str = "auto") -> None:
        self._function, self._requested = function, backend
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
        if kwargs:
            args = positional_arguments(self._function, args, kwargs)
        for entry in self._entries:
            values = entry.match(args)
            if values is not None:
                break
        else:
            entry, values = self._add(args)
        if entry.run is not None:
            _set_last(self, entry)
            try:
                return entry.run(*values) if entry.watch is None else entry.watch(args, entry.run(*values))
            except (RuntimeError, IndexError, torch.jit.Error) as error:
                # Eager has the user's own exception, and serves what we can't: torch.func and forward mode.
                if not (entry.repeatable or isinstance(error, NotImplementedError) or private.transforms_active()):
                    raise
        _set_last(self, _EAGER)
        return self._function.apply(*args)

    __call__ = apply

    def _add(self, args: tuple[Any, ...]) -> tuple[_Entry, tuple[Any, ...]]:
        values: list[Any] = []
        template = argument_template(args, lambda leaf: None, values)
        on_cpu = all(value.is_cpu for value in values if isinstance(value, torch.Tensor))
        if (
            private.transforms_active()
            or private.is_tracing()
            or self._reads_late
            or (self._requested == "auto" and not on_cpu)
        ):
            return _EAGER, ()
        with self._lock:
            try:
                if self._recordings >= MAX_RECORDINGS and self._requested == "auto":
                    self._warn(f"it has been recorded {MAX_RECORDINGS} times, for ever new arguments or globals")
                    return _EAGER, ()
                self._recordings += 1
                entry = self._compile(template, values)
            except GradwrightError as error:
                if error.findings[0].code == codes.EAGER_FAILS.number:
                    return _EAGER, ()
                if self._requested != "auto":
                    raise
                self._warn(f"\n{error}")
                # A Late is often new at each call, and each would be recorded again.
                self._reads_late = has_late(args)
                entry = _Entry(matcher(template, values, Depends.TYPES, []))
            self._entries = [entry, *self._entries[: MAX_RECORDINGS - 1]]
        return entry, tuple(values)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"gradwright runs {self._function.__name__} as it is: {reason}", stacklevel=4)

    def _compile(self, template: tuple[Any, ...], values: list[Any]) -> _Entry:
        # With `setup_context`, `apply` fills in defaults. They are constants here.
        complete = positional_arguments(self._function, template, {})
        captured = capture_function(Request(self._function, complete, values, attributes=own_attributes(values)))
        if self._requested == "auto":
            _check_general(captured)
        level = min(captured.specific_to, Depends.SIZES)
        entry = _Entry(matcher(template, values, level, captured.reads, captured.absent))
        entry.backend = "portable" if self._requested == "portable" else "native"
        entry.repeatable = not any(overwritten_inputs(p) or draws(p.forward) for p in captured.programs)
        entry.run = _runner(captured, entry, values)
        if captured.late_reads or captured.kept_arguments:
            entry.watch = late_watch(captured, len(template), self._changed_late)
        return entry

    def _changed_late(self) -> None:
        self._entries, self._reads_late = [], True
        message = f"a value that {self._function.__name__}.backward reads was changed after the compiled forward ran"
        advice = "Keep it in a tensor and update that in place, or don't compile this Function. It now runs as it is."
        raise Unsupported(codes.SIDE_EFFECT(message, defined_at(backward_of(self._function)), help=advice))

    def __getattr__(self, name: str) -> Any:
        """As a class decorator, this stands where the class stood, and its methods may use the class's attributes."""
        if name in Op.__slots__:
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value) if hasattr(Op, name) else setattr(self._function, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = self._function.__module__, self._function.__qualname__
        if getattr(sys.modules.get(module), name, None) is self:
            return _decorated, (module, name)
        return Op, (self._function, self._requested)

    def __repr__(self) -> str:
        return f"<gradwright.Op {self._function.__qualname__}>"


# Past `__setattr__`, which is too slow for every call.
_set_last = vars(Op)["_last"].__set__


def _decorated(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def _check_general(captured: Captured) -> None:
    """Raises if the generated code would raise on a call that the Function itself can serve."""
    if all(map(always_raises, captured.programs)):
        raise Unsupported(
            codes.CONSTRUCT(
                "backward raises, perhaps for want of a value that is set later", captured.programs[0].location
            )
        )
    for program in captured.programs:
        for guard in program.guards:
            if getattr(guard.args[0], "depends", None) is Depends.DATA:
                raise Unsupported(codes.CONSTRUCT(f"this holds for some values only: {guard.message}", guard.location))
        if program.nested_call:
            raise Unsupported(
                codes.CONSTRUCT("a Function in backward would lose its second derivative", program.nested_call)
            )


def _runner(captured: Captured, entry: _Entry, example: list[Any]) -> Callable[..., Any]:
    programs, lifted, outputs = captured.programs, captured.lifted, captured.output_template

    @functools.cache
    def native(program: Program) -> Callable[..., Any]:
        library = generate(program)
        entry.source = library.source
        return private.direct_call(loading.load(library))

    call: Callable[..., Any]
    if entry.backend == "portable":
        from ._formats.torchscript import convert

        call, entry.source = convert.function(lower(programs, "portable", order=1))
    else:
        call = native(choose(programs, example))
        if len(programs) > 1:
            call = lambda *values: native(choose(programs, values))(*values)  # noqa: E731
        if not lifted and type(outputs) is Hole:
            return call

    def run(*values: Any) -> Any:
        results = call(*values, *lifted)
        return fill(outputs, results if isinstance(results, tuple) else (results,))

    return run


def compile(function: Any = None, *, backend: str = "auto") -> Any:
    """Compile a `torch.autograd.Function` into an `Op`. It also works as a class decorator, with or without arguments.

    With `backend="auto"`, what can't be compiled runs as it is, with one warning. With "native" or "portable" it
    raises `Unsupported` instead.
    """
    check_backend(backend)
    if function is None:
        return functools.partial(compile, backend=backend)
    if isinstance(function, Op):
        function = function._function
    if not (inspect.isclass(function) and issubclass(function, torch.autograd.Function)):
        message = f"gw.compile takes a subclass of torch.autograd.Function, and got a {type(function).__name__}"
        raise Unsupported(codes.USAGE(message, help="Compile each Function of a model, or use gw.script on the model."))
    return Op(function, backend)
