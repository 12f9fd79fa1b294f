"""The interpreter's state, and the boundary between interpreted code and code that runs as it is."""

import ast
import contextlib
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._findings import codes
from ..._findings.finding import NOWHERE, Location
from ..._ir.errors import Mirror
from ..._ir.graph import Node
from ..._ir.passes.raising import keep_errors, protect
from ..._ir.program import UNHANDLED
from ..._objects.functions import in_torch, is_ours
from ..._objects.state import MISSING, Slot, Snapshot
from ..._torch_private.apply import intercept_apply
from ..._torch_private.modes import inside_forward
from ..._torch_private.modules import module_parts, python_class
from ..advice import Stack
from ..bookkeeping import Write
from ..errors import facts_of
from ..policy import Fork, Restart
from ..recorder import Recorder, Refused
from ..staging import Stager
from ..symbols import ACTIVE, NAMELESS, Sym, concrete
from ..tensors import functions
from ..text import spelled
from ..world import World
from .catching import has_handler
from .iterators import Consumer, Iterators, is_iterator

# These need the actual value when C code asks for them.
_WANTED_PLAIN = frozenset(("__bool__", "__int__", "__float__", "__index__", "__len__", "size", "shape", "numel"))
_WANTED_PLAIN |= {"dtype", "requires_grad", "is_cuda", "is_cpu", "is_floating_point", "is_complex", "is_contiguous"}
_ITERATING = (iter, list, tuple, enumerate, zip, reversed)
# These don't advance an iterator that they are given.
_NOT_ADVANCING = (getattr, setattr, delattr, bool)
# One recording at a time, since each would take the other's writes for the user's.
_recording = threading.RLock()


@dataclass(frozen=True)
class OpenLoop:
    fork: Fork
    staged: bool
    # For one that is being unrolled: whether another attempt could stage it.
    stageable: bool = False


@dataclass(eq=False)
class Frame:
    function: types.FunctionType
    # Every variable is a cell, so that nested functions can be real closures.
    cells: dict[str, types.CellType]
    declared_global: frozenset[str]
    line: int
    # What a `yield` hands its item to.
    consume: Consumer | None = None
    loops: list[OpenLoop] = field(default_factory=list)
    # Its `def`, what it was called with, and the statement that is running.
    definition: ast.AST | None = None
    arguments: Sequence[Any] = ()
    statement: ast.stmt | None = None

    @property
    def location(self) -> Location:
        return Location(self.function.__code__.co_filename, self.line)


class _Watcher(TorchFunctionMode):
    """Sees the tensor operations of code that runs as it is."""

    def __init__(self, machine: "Machine") -> None:
        super().__init__()
        self.machine = machine
        self.started_inside_forward = inside_forward()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        machine = self.machine
        if not machine.recorder.watching:
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        frames = _running_frames()
        nodes = machine.recorder.scopes[-1].block.nodes
        count = len(nodes)
        machine.unseen_at = Location(frames[0].f_code.co_filename, frames[0].f_lineno) if frames else None
        try:
            if inside_forward() and not self.started_inside_forward:
                message = "this Function is called through an alias of its `apply`, by code that can't be interpreted"
                raise machine.recorder.stop(codes.CONSTRUCT, message, "Write Function.apply(...) at that call.")
            with self, machine.recorder.watch(False):
                if name == "__get__":
                    name = getattr(func.__self__, "__name__", "")
                    result = functions.get_attribute(machine.recorder, args[0], name)
                elif name == "__set__":
                    return functions.set_attribute(machine.recorder, args[0], func.__self__.__name__, args[1])
                else:
                    result = machine.call(func, args, kwargs or {})
                return concrete(result) if name in _WANTED_PLAIN else result
        except Exception as error:
            machine.raised_unseen.append(error)
            raise
        finally:
            machine.assume_no_unseen_error(nodes[count:], [frame.f_code for frame in frames])
            machine.unseen_at = None


def _running_frames() -> list[types.FrameType]:
    """The frames of the user's that Python itself is running on our behalf, from the innermost."""
    frame, found = sys._getframe(2), []
    while frame.f_back is not None and not is_ours(frame.f_code):
        if not in_torch(frame.f_code):
            found.append(frame)
        frame = frame.f_back
    return found


def _own_children(value: Any) -> Any:
    """Iterating over a scripted container would give the modules that it was compiled from, in their own modes."""
    kind = python_class(value) if issubclass(type(value), torch.nn.Module) else None
    is_list = kind is not None and issubclass(kind, torch.nn.Sequential | torch.nn.ModuleList)
    return list(module_parts(value).children.values()) if is_list else value


def _makes_its_result(function: Any) -> bool:
    return function is iter or type(function) is type or inspect.isgeneratorfunction(function)


class _Entered:
    """Makes a frame the innermost."""

    def __init__(self, machine: "Machine", frame: Frame) -> None:
        self.machine, self.frame = machine, frame

    def __enter__(self) -> None:
        self.machine.frames.append(self.frame)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and facts_of(error).raised_at is None:
            facts_of(error).raised_at = self.machine.location()
        if error is not None and not facts_of(error).stack:
            facts_of(error).stack = self.machine.stack()
        self.machine.frames.pop()


class Machine:
    # A file is verified on many calls, and `gw.compile` on one. So only a file calls a registered C++ operator,
    # which may have a state, and only a file does without a memoised function's cache.
    is_shipping = False

    def __init__(self, recorder: Recorder, world: World) -> None:
        self.recorder, self.world = recorder, world
        self.frames: list[Frame] = []
        # Beside the variables: what else staged code may assign to.
        self.roots: list[Any] = []
        # For each generator that has not ended: the variables through which it shares state.
        self.suspended: dict[Frame, list[types.CellType]] = {}
        # For each open `try` and `with` statement: whether it began in code that the example may not have led into.
        self.catchers: list[bool] = []
        # Nodes that a statement ran only to see whether they raise.
        self.tested: set[Node] = set()
        # The errors of tensor operations that were raised into code which runs as it is.
        self.raised_unseen: list[Exception] = []
        # The generators that Python itself runs.
        self._generators: list[weakref.ref[Any]] = []
        # What memoised functions have returned for the tensors of this run, each with its arguments.
        self.memoised: dict[Any, tuple[Any, Any]] = {}
        # What `replace=` records in the place of a callable, and the keys that have been met.
        self.stand_ins: Mapping[Any, Any] = {}
        self.replaced: set[Any] = set()
        self.stager = Stager(recorder, self._snapshot)
        self.iterators = Iterators(recorder, world)
        # The functions that interpreted code has defined. Unlike all others, they aren't part of the world.
        self.made: set[types.FunctionType] = set()
        self.unseen_at: Location | None = None
        # Where a change to the world is blamed, if we didn't see it happen.
        self.suspect = NOWHERE
        recorder.locate = self.location

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def interpret_stand_in(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Interpret a function of our own, which `call` would just run."""
        raise NotImplementedError

    def listed(self, iterable: Any) -> Any:
        """`list(iterable)`, which may be symbolic."""
        raise NotImplementedError

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function.apply(*args, **kwargs)`."""
        raise NotImplementedError

    def read_state(self, module: torch.nn.Module, name: str) -> Any:
        """What captured code is to see as `module.name`, or MISSING for the real attribute."""
        return MISSING

    def write_state(self, module: torch.nn.Module, name: str, value: Any) -> bool:
        """Take `module.name = value` into the recording, if that is possible."""
        return False

    def may_change(self, container: Any, what: str, key: Any = MISSING) -> bool:
        """Called before a write to a container of the world. If that isn't allowed, this refuses it."""
        self.recorder.report(Write(what, self.location()).refusal())
        return False

    def module_behind(self, table: Any, key: Any) -> torch.nn.Module | None:
        """The module whose attribute `key` is `table[key]`, if the recording keeps that module's state."""
        return None

    def keep_changes(self, changes: list[tuple[Slot, Any]]) -> list[Slot]:
        """Told of each slot of the world that has changed, before it is put back. Returns those that must not."""
        return [slot for slot, _ in changes]

    def leave_out(self, function: Any, note: str) -> None:
        """The recording does without what `function` does besides computing."""
        self.recorder.note(note)

    def before_unknown_call(self, function: Any) -> None:
        """C code is about to run on plain values. Its result will be taken for a constant."""

    def stack(self) -> Stack:
        return [(frame.function, frame.location) for frame in self.frames]

    def location(self) -> Location:
        """The innermost line outside torch, or failing that the innermost."""
        frames = [frame for frame in self.frames if not is_ours(frame.function.__code__)]
        own = [frame for frame in frames if not in_torch(frame.function.__code__)] or frames
        return self.unseen_at or (own[-1].location if own else self.suspect)

    def _snapshot(self) -> Snapshot:
        cells = [cell for frame in self.frames for cell in frame.cells.values()]
        cells += [cell for state in self.suspended.values() for cell in state]
        snapshot = Snapshot(exclude=self.world.snapshot).add(*cells, *self.roots)
        for container in self.world.written.values():
            snapshot.add_shallow(container)
        return snapshot.add(*self.world.stored.values())

    @contextlib.contextmanager
    def rooted(self, container: Any) -> Iterator[None]:
        """Let staged code assign to the items of `container`."""
        self.roots.append(container)
        try:
            yield
        finally:
            self.roots.pop()

    def entered(self, frame: Frame) -> "_Entered":
        return _Entered(self, frame)

    def unstage(self, depth: int = 0) -> None:
        """Called before a change that staging could not roll back. The outermost `depth` scopes may stay."""
        for scope in reversed(self.recorder.scopes[depth:]):
            if scope.fork is not None:
                raise self.recorder.policy.give_up(scope.fork, entirely=True)

    def natively(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Let Python run `function`, and record the tensor operations in it."""
        if function is not bool and function is not setattr:
            args = tuple(map(spelled, args))
        if function in _ITERATING:
            args = tuple(map(_own_children, args))
        if not any(function is each for each in _NOT_ADVANCING):
            for arg in (getattr(function, "__self__", None), *args, *kwargs.values()):
                if is_iterator(arg):
                    self.iterators.advance(arg)
        nodes = self.recorder.scopes[-1].block.nodes
        count, recorded = len(self.raised_unseen), len(nodes)
        try:
            with self.recorder.watch(True):
                result = function(*args, **kwargs)
            if type(function) is types.FunctionType:
                # Unlike a tensor operation, arithmetic doesn't show us which functions are running.
                mirrors: list[Node] = [node for node in nodes[recorded:] if isinstance(node, Mirror)]
                self.assume_no_unseen_error(mirrors, self.world.scanned_code())
            for error in self.raised_unseen[count:]:
                self.recovered(error)
        finally:
            del self.raised_unseen[count:]
        if is_iterator(result) and _makes_its_result(function):
            self.iterators.made(result)
            self._generators += [weakref.ref(result)] if inspect.isgeneratorfunction(function) else []
        return result

    def assume_no_error(self, nodes: list[Node], where: Location, *, catches_operators: bool = True) -> None:
        """A handler at `where` would catch the errors of `nodes`. Only the path of the example is recorded."""
        if protect(nodes, f"{UNHANDLED} ({where.brief})", catches_operators=catches_operators):
            inner, self.unseen_at = self.unseen_at, where
            self.recorder.note_lost_handler()
            self.unseen_at = inner

    def assume_no_unseen_error(self, nodes: list[Node], running: Iterable[types.CodeType]) -> None:
        """The same, for code that runs as it is."""
        handling = next(filter(has_handler, running), None) if nodes else None
        if handling is not None:
            self.assume_no_error(nodes, Location(handling.co_filename, handling.co_firstlineno))

    def recovered(self, error: BaseException | None) -> None:
        """The user's code goes on after `error`."""
        while error is not None and not facts_of(error).depends_on_data:
            error = error.__context__
        if error is not None:
            self.recorder.refuse(
                codes.CONSTRUCT,
                "this recovers from an error of a tensor operation, which other inputs may not cause",
                "Test for the condition with `if` instead.",
            )

    def _on_apply(self, real: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.recorder.watching:
            return real(*args, **kwargs)
        with self.recorder.watch(False):
            return (
                self.call(function.apply, args, kwargs)
                if function in self.stand_ins
                else self.apply_function(function, args, kwargs)
            )

    @contextlib.contextmanager
    def _closing_generators(self) -> Iterator[None]:
        """When a recording is given up, one that Python runs may be in the middle of a mode that it has entered."""
        try:
            yield
        except BaseException:
            for generator in filter(None, (reference() for reference in reversed(self._generators))):
                with contextlib.suppress(Exception, Refused):
                    generator.close()
            raise

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start recording. On exit, the world is as it was, and a change to it is a finding."""
        token = ACTIVE.set(self.recorder)
        learnt, first = self.recorder.policy.learnt(), self.recorder.scopes[0].block
        try:
            with _recording, _Watcher(self), intercept_apply(self._on_apply), self._closing_generators():
                yield
            if self.recorder.policy.learnt() != learnt:
                # Code that ran as it is has caught the request to start over.
                raise Restart
            for block in dict.fromkeys((first, self.recorder.scopes[0].block)):
                keep_errors(block, self.tested)
        finally:
            ACTIVE.reset(token)
            changes = self.keep_changes([c for c in self.world.snapshot.changes() if c[0].key != "__warningregistry__"])
            self.world.snapshot.restore()
            if changes:
                what = f"`{changes[0].key}`" if type(changes[0].key) is str else "a Python object"
                self.recorder.findings.append(codes.SIDE_EFFECT(f"this code changes {what}", self.suspect))

    def name_value(self, holder: Any, name: str) -> None:
        """Let generated code and messages use the user's name for a value."""
        value = holder.value if type(holder) is Sym else self.recorder.known_value(holder)
        if value is not None and not value.name:
            value.name = name
        if type(holder) is Sym and holder.text == NAMELESS and name.isidentifier():
            holder.text = name
