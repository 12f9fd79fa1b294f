"""Sees each torch operation, in the steps that are followed closely.

It is a function mode. A dispatch mode would see more, but it switches `torch.compile` off and hides in-place errors.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._findings.errors import drop_own_frame
from ..._objects.functions import in_torch, is_ours
from ..._torch_private import autograd as private
from ..._torch_private.functions import never_compile
from ..evidence.values import tensors_among
from .patching import once_imported, patched
from .writes import OPERATORS, writes_in_place

_ALIASES = {
    **{"truediv": "div", "rtruediv": "div", "rdiv": "div", "true_divide": "div", "divide": "div"},
    **{"radd": "add", "rsub": "sub", "rmul": "mul", "rpow": "pow", "rmatmul": "matmul"},
    **{"arccos": "acos", "arcsin": "asin", "arctanh": "atanh", "arccosh": "acosh", "arctan2": "atan2"},
}
_REVERSED = {"__rtruediv__", "__rdiv__", "__rpow__", "__rsub__"}
_BUILT_IN = frozenset((types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType))
# The only properties that give a tensor's values.
_VALUE_PROPERTIES = {"data", "T", "mT"}


@dataclass(slots=True)
class Operation:
    # As it was called: `__itruediv__`, `add_`, or `data` for a property.
    spelling: str
    # `div` for every way to divide.
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType
    result: Any = None
    # For each of `inputs`, before the call.
    versions: list[int] = field(default_factory=list)
    # The tensor that is about to be overwritten was not finite.
    spoiled: bool = False
    _inputs: list[torch.Tensor] | None = None

    @property
    def in_place(self) -> bool:
        return writes_in_place(self.spelling) or self.kwargs.get("inplace") is True

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.args[::-1] if self.spelling in _REVERSED else self.args

    @property
    def inputs(self) -> list[torch.Tensor]:
        if self._inputs is None:
            self._inputs = list(tensors_among((*self.args, *self.kwargs.values())))
        return self._inputs

    @property
    def outputs(self) -> list[torch.Tensor]:
        return list(tensors_among((self.args[0] if self.spelling == "__setitem__" else self.result,)))


class Observer(Protocol):
    def wants(self, spelling: str) -> bool: ...
    def before(self, operation: Operation) -> bool: ...
    def after(self, operation: Operation) -> None: ...
    def compiled_code_entered(self) -> None: ...


@functools.lru_cache(maxsize=2048)
def plain_name(spelling: str) -> str:
    stem = (spelling[3:] if spelling in OPERATORS and spelling != "__setitem__" else spelling).strip("_")
    return _ALIASES.get(stem, stem)


def _spelling(function: Any) -> str | None:
    name: str = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(function, "__self__", None), "__name__", "")
    if name == "__set__":
        return f"set_{attribute}" if attribute == "data" else None
    return attribute if attribute in _VALUE_PROPERTIES else None


def _function_of(frame: FrameType) -> types.FunctionType:
    """One with the frame's code, whose defaults are the arguments of that call."""
    code, given = frame.f_code, frame.f_locals
    defaults = tuple(given[name] for name in code.co_varnames[: code.co_argcount])
    cells = tuple(types.CellType(given[name]) for name in code.co_freevars)
    function = types.FunctionType(code, frame.f_globals, None, defaults, cells)
    function.__kwdefaults__ = dict(given)
    return function


def _unpatched(function: Any, frame: FrameType) -> Any:
    """Torch's Python functions hand themselves over by name. A wrapper under that name has run already."""
    caller = frame.f_back
    if frame.f_code is not torch.overrides.handle_torch_function.__code__ or caller is None:
        return function
    code = function.__code__ if type(function) is types.FunctionType else None
    if code is caller.f_code or (code and (in_torch(code) or is_ours(code))) or not in_torch(caller.f_code):
        return function
    is_torchs = code is None and type(function).__module__.partition(".")[0] in ("torch", "builtins")
    return function if is_torchs else _function_of(caller)


class _Thread(threading.local):
    pushed = False
    # Torch takes a mode off the stack while its handler runs, and then puts it back.
    handling = 0


class Operations(TorchFunctionMode):
    def __init__(self, observer: Observer, guarded: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._observer, self._guarded, self._thread = observer, guarded, _Thread()
        self._wanted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if type(func) not in _BUILT_IN:
            func = _unpatched(func, sys._getframe(1))
        operation, spelling = None, _spelling(func) if self._wanted else None
        if spelling and self._observer.wants(spelling) and not private.is_recording():
            with self._guarded():
                candidate = Operation(spelling, plain_name(spelling), args, kwargs, sys._getframe(1))
                operation = candidate if self._observer.before(candidate) else None
        self._thread.handling += 1
        try:
            result = func(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise
        finally:
            self._thread.handling -= 1
        if operation is not None:
            operation.result = result
            with self._guarded():
                self._observer.after(operation)
        return result

    def switch(self, wanted: bool) -> None:
        """Where the stack can't be changed now, the mode passes calls on until the next `settle`."""
        self._wanted = wanted
        self.settle()

    def switch_soon(self, wanted: bool, is_safe: Callable[[FrameType], bool]) -> None:
        """For a call from inside an operation: the switch is made when a safe frame next runs."""
        self._wanted = wanted

        def profiler(frame: FrameType, event: str, argument: Any) -> None:
            if is_safe(frame):
                sys.setprofile(None)
                self.settle()

        if sys.getprofile() is None and self._thread.pushed != wanted:
            sys.setprofile(profiler)

    def settle(self) -> None:
        if (
            self._thread.pushed == self._wanted
            or self._thread.handling
            or private.in_backward()
            or private.in_compiler()
        ):
            return
        modes = private.function_modes()
        others, device = [mode for mode in modes if mode is not self], private.default_device_mode()
        if self._wanted and (device is None or device in others):
            # Under the script's own modes, so that their `with` blocks still pop the right one.
            others.insert(0 if device is None else 1, self)
        elif self._wanted or len(others) == len(modes):
            return
        private.set_function_modes(others)
        self._thread.pushed = self._wanted

    def _hidden_from_attention(self, stack: contextlib.ExitStack) -> None:
        """Attention layers skip their fast path under any function mode, which changes what they return."""
        real = torch.overrides.has_torch_function

        def has_torch_function(relevant_args: Any) -> bool:
            if is_dynamo_compiling() or not self._thread.pushed or private.function_modes() != [self]:
                return real(relevant_args)
            private.set_function_modes([])
            try:
                return real(relevant_args)
            finally:
                private.set_function_modes([self])

        stack.callback(private.script_as(has_torch_function, real))
        stack.enter_context(patched(torch.overrides, "has_torch_function", has_torch_function))

    def _hidden_from_compiler(self, stack: contextlib.ExitStack) -> None:
        """Dynamo would compile the mode into its graphs, and compile again whenever the mode came or went."""
        module, name = private.COMPILED_ENTRY
        real = getattr(sys.modules[module], name)

        def entering(callback: Any) -> Any:
            if callback is not None:
                self._observer.compiled_code_entered()
            return real(callback)

        never_compile(entering.__code__, nor_callees=True)
        stack.enter_context(patched(sys.modules[module], name, entering))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._hidden_from_attention(stack)
            stack.enter_context(once_imported(private.COMPILED_ENTRY[0], lambda: self._hidden_from_compiler(stack)))
            stack.callback(self.switch, False)
            yield
