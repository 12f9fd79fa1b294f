"""The private APIs that let us stand beside a custom Function's forward and backward."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionMeta

_frames: Any = torch._C._dynamo.eval_frame
_MISSING: Any = object()
# The methods through which the engine calls a backward, with whether each gets the gradients in one list.
_BACKWARD_METHODS = {"apply": False} | ({"apply_boxed": True} if hasattr(BackwardCFunction, "apply_boxed") else {})
_BACKWARD_CODE = tuple(getattr(BackwardCFunction, name).__code__ for name in _BACKWARD_METHODS)


def never_compile(code: types.CodeType, *, nor_callees: bool) -> None:
    """Keep torch.compile from taking our hooks for part of the model, after a graph break."""
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip if nor_callees else default))


def is_plain_eager() -> bool:
    """False under torch.compile, torch.func, jit.trace and dispatch modes, such as that of fake tensors."""
    return not (
        _frames.get_eval_frame_callback()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.compiler.is_compiling()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def function_behind(ctx: Any) -> Any:
    return ctx._forward_cls


def clears_saved_tensors(function: Any) -> bool:
    """Whether reading `ctx.saved_tensors` frees them. An older torch has no such option, whatever the class sets."""
    option = "clear_saved_tensors_on_access"
    return hasattr(torch.autograd.Function, option) and bool(getattr(function, option))


def is_recording(ctx: Any) -> bool:
    """During forward: whether this call will be in a graph. `needs_input_grad` ignores `no_grad`."""
    return bool(ctx.next_functions)


def marked_dirty(ctx: Any) -> tuple[Any, ...]:
    """During forward."""
    return tuple(ctx.dirty_tensors or ())


def marked_non_differentiable(ctx: Any) -> tuple[Any, ...]:
    """During forward."""
    return tuple(ctx.non_differentiable or ())


def to_be_saved(ctx: Any) -> tuple[Any, ...]:
    """During forward: what was given to `save_for_backward`."""
    return tuple(ctx.to_save or ())


def peek_saved(ctx: Any) -> list[torch.Tensor | None]:
    """`ctx.saved_tensors` with no version check. What a hook packed is None: checkpointing allows one unpacking."""
    try:
        raw = ctx._raw_saved_tensors
    except RuntimeError:  # An earlier backward freed them.
        return []
    return [saved.data if saved.unpack_hook is None else None for saved in raw]


def expected_shapes(ctx: Any) -> dict[int, tuple[int, ...]]:
    """The shape of each argument that needs a gradient, by position, as the engine will check it."""
    edges = [edge for edge in ctx.next_functions if edge[0] is not None]
    positions = [position for position, needed in enumerate(ctx.needs_input_grad) if needed]
    if len(edges) != len(positions):
        return {}
    records = (node._input_metadata[slot] for node, slot in edges)
    return {p: tuple(r.shape) for p, r in zip(positions, records, strict=True) if not r.is_nested_tensor}


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a view keeps alive."""
    return tensor._base


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory. None for those with no plain storage."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):
        return None


class _Detour:
    """Answers one thread's next lookup of `Fn.<name>`, without touching `Fn`.

    A data descriptor on a metaclass comes before the class's own attribute. It is there only while a thread waits.
    """

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.RLock()
        self._waiting: dict[int, tuple[type, Callable[[Any], Any]]] = {}

    def arm(self, function: type, wrap: Callable[[Any], Any]) -> None:
        with self._lock:
            self._waiting[threading.get_ident()] = function, wrap
            self._update()

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._update()

    def _update(self) -> None:
        if self._waiting:
            setattr(FunctionMeta, self._name, self)
        elif self._name in vars(FunctionMeta):
            delattr(FunctionMeta, self._name)

    def __get__(self, function: Any, owner: Any = None) -> Any:
        if function is None:
            return self
        real = next(vars(cls)[self._name] for cls in function.__mro__ if self._name in vars(cls))
        if hasattr(type(real), "__get__"):
            real = type(real).__get__(real, None, function)
        with self._lock:
            awaited, wrap = self._waiting.pop(threading.get_ident(), (None, None))
            self._update()
        return wrap(real) if wrap is not None and awaited is function else real

    def __set__(self, function: Any, value: Any) -> None:
        with self._lock:
            if self._name in vars(FunctionMeta):
                delattr(FunctionMeta, self._name)
            setattr(function, self._name, value)
            self._update()


# `apply` makes the ctx and then looks up `forward`. After forward it looks up `setup_context`, if there is one.
next_forward, next_setup_context = _Detour("forward"), _Detour("setup_context")


def hook_calls(new_ctx: Callable[[Any], None], wrap_backward: Callable[[Any, bool], Any]) -> Callable[[], None]:
    """Run `new_ctx(ctx)` in every `apply`, and every backward through `wrap_backward(method, boxed)`. Returns an undo.

    `apply` itself can't be patched: aliases of it are bound already, and from torch 2.14 it is C.
    """
    cls: Any = BackwardCFunction
    hooks = {"__init__": new_ctx}
    hooks |= {name: wrap_backward(getattr(cls, name), boxed) for name, boxed in _BACKWARD_METHODS.items()}
    before = {name: vars(cls).get(name, _MISSING) for name in hooks}
    for name, hook in hooks.items():
        setattr(cls, name, hook)

    def undo() -> None:
        for name, old in before.items():
            delattr(cls, name) if old is _MISSING else setattr(cls, name, old)
        next_forward.clear()
        next_setup_context.clear()

    return undo


def next_node_number() -> int:
    """Each thread numbers its graph nodes in the order in which it makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    """The accumulator of a leaf has no place in the order, and counts as new."""
    number = int(node._sequence_nr())
    return next_node_number() if number == 2**64 - 1 else number


def backward_pass() -> int:
    """A number that differs for each run of the engine."""
    return int(torch._C._current_graph_task_id())


def running_nodes() -> list[Any]:
    """The node whose backward is running, then each Function whose backward started that one, as a checkpoint does."""
    node = torch._C._current_autograd_node()
    found = [] if node is None else [node]
    frame: types.FrameType | None = sys._getframe(1)
    while found and frame is not None:
        if frame.f_code in _BACKWARD_CODE and frame.f_locals["self"] is not found[-1]:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


@contextlib.contextmanager
def hooks_suspended(tensor: torch.Tensor) -> Iterator[None]:
    """The gradient hooks of `tensor` don't run. Autograd holds on to their table, so that is emptied and filled."""
    table: dict[int, Any] = tensor._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(hooks)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, number: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def tensor_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Those that see a gradient before it is stored, and those that run afterwards."""
    return [*(tensor._backward_hooks or {}).values()], [*(tensor._post_accumulate_grad_hooks or {}).values()]


def defines_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


@functools.cache
def _once_differentiable_code() -> types.CodeType:
    return torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(function: Any) -> bool:
    return getattr(function, "__code__", None) is _once_differentiable_code()
