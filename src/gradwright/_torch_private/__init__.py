"""Every private API of PyTorch that we use. Each has a test that fails when it changes."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling

from .functions import never_compile

Overload: TypeAlias = torch._ops.OpOverload
Packet: TypeAlias = torch._ops.OpOverloadPacket

function_mode_active: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_tracing: Callable[[], bool] = torch._C._is_tracing
autocast_active: Callable[[], bool] = torch._C._is_any_autocast_enabled
_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_eval_frame_callback: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback
CXX11_ABI = int(torch._C._GLIBCXX_USE_CXX11_ABI)

# Questions about the context of a call, whose answer is "no" wherever a shipped file runs.
CONTEXT_QUERIES = (
    torch._C._are_functorch_transforms_active,
    torch._C._functorch.is_legacy_batchedtensor,
    torch._C._is_tracing,
)
# Each takes a condition first, and raises if it is false.
ASSERTIONS = (torch._assert, torch._check)


@dataclass(frozen=True)
class Formal:
    """An argument in an operator's schema. `type` is spelled like `Optional[List[int]]`."""

    name: str
    type: str
    length: int
    keyword_only: bool
    has_default: bool
    default: Any
    is_out: bool
    aliased: bool
    written: bool


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    formals: tuple[Formal, ...]
    returns: tuple[str, ...]
    return_names: tuple[str, ...]


@functools.cache
def schema(op: Overload) -> Schema:
    raw: Any = op._schema
    formals = tuple(
        Formal(
            a.name,
            str(a.real_type),
            a.N or 0,
            a.kwarg_only,
            a.has_default_value(),
            a.default_value,
            a.is_out,
            a.alias_info is not None,
            a.alias_info is not None and a.alias_info.is_write,
        )
        for a in raw.arguments
    )
    types_, names = tuple(str(r.real_type) for r in raw.returns), tuple(r.name for r in raw.returns)
    return Schema(raw.name.removeprefix("aten::"), raw.overload_name, formals, types_, names)


@functools.cache
def overloads(name: str) -> tuple[Overload, ...]:
    """The overloads of `aten::name` that the dispatcher knows. The others exist only in TorchScript."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, Packet):
        return ()
    found = (getattr(packet, overload) for overload in packet.overloads())
    return tuple(op for op in found if torch._C._dispatch_has_kernel(op.name()))


def operator_name(op: Overload | Packet) -> str:
    return str(op._schema.name if isinstance(op, Overload) else op._qualified_op_name)


def is_composite(op: Overload) -> bool:
    """Whether `op` is written in terms of other operators. Such an operator may return its argument unannounced."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


def direct_call(op: Overload) -> Callable[..., Any]:
    """`op` without its Python wrapper."""
    call: Callable[..., Any] = op._op
    return call


def is_torch_builtin(function: Any) -> bool:
    """Whether `function` is a C function of torch that stands for an ATen operator."""
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    homes = [
        getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft", "_sparse")
    ]
    return any(getattr(home, function.__name__, None) == function for home in homes)


def is_tensor_method(function: Any) -> bool:
    """Whether `function` is an unbound C method of tensors, such as `torch.Tensor.add`."""
    return getattr(function, "__objclass__", None) is torch._C.TensorBase


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, number: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def tensor_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


# The attributes of an `nn.Module` that hold the hooks of its calls.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(frozen=True)
class ModuleParts:
    """The tables inside an `nn.Module`. All are empty if its `__init__` never ran."""

    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    non_persistent: set[str]
    backward_hooks: list[Any]
    # Each with whether it takes keyword arguments.
    pre_hooks: list[tuple[Any, bool]]
    post_hooks: list[tuple[Any, bool]]


def module_parts(module: torch.nn.Module) -> ModuleParts:
    own, shared = vars(module), torch.nn.modules.module

    def hooks(table: str) -> list[tuple[Any, bool]]:
        keyed = {**getattr(shared, f"_global{table}_with_kwargs", {}), **own.get(f"{table}_with_kwargs", {})}
        found = [*getattr(shared, f"_global{table}").items(), *own.get(table, {}).items()]
        return [(hook, key in keyed) for key, hook in found]

    return ModuleParts(
        dict(own.get("_parameters", {}).items()),
        dict(own.get("_buffers", {}).items()),
        dict(own.get("_modules", {}).items()),
        own.get("_non_persistent_buffers_set", set()),
        [hook for table in ("_backward_hooks", "_backward_pre_hooks") for hook, _ in hooks(table)],
        hooks("_forward_pre_hooks"),
        hooks("_forward_hooks"),
    )


def copy_module(module: torch.nn.Module, cls: type[torch.nn.Module], children: dict[str, Any]) -> torch.nn.Module:
    """A shallow copy of `module`, of another class and with other children."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module), _modules=children)
    return copy


def fill_module(
    module: torch.nn.Module, parameters: dict[str, Any], buffers: dict[str, Any], children: dict[str, Any]
) -> None:
    """Register members without the checks on their names and types."""
    module._parameters.update(parameters)
    module._buffers.update(buffers)
    module._modules.update(children)


def defines_setup_context(function: Any) -> bool:
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


@functools.cache
def _once_differentiable_code() -> types.CodeType:
    return torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(function: Any) -> bool:
    return getattr(function, "__code__", None) is _once_differentiable_code()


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
        if handler is None or _eval_frame_callback():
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
    """Is the `apply` of every Function while any thread has a handler."""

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


def inside_forward() -> bool:
    """Whether a Function's forward is running, which turns forward-mode differentiation off."""
    return not torch._C._is_fwd_grad_enabled()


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


def forward_mode_active() -> bool:
    """Whether any thread is inside `torch.autograd.forward_ad.dual_level`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_observed() -> bool:
    """Whether PyTorch is tracing, compiling or transforming this thread's calls, or showing them to a mode."""
    return bool(
        function_mode_active() or _dispatch_modes() or transforms_active() or is_tracing() or _eval_frame_callback()
    )


def pack_hook() -> Any:
    """The innermost hook that this thread's saved tensors go through, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def wrap_recomputation(hook: Any, wrap: Callable[[Any], Any]) -> None:
    """If `hook` is the pack hook of a checkpoint, replace the function that its backward runs with `wrap` of it."""
    if getattr(hook, "__module__", None) == "torch.utils.checkpoint" and "frame" in hook.__code__.co_freevars:
        frame = hook.__closure__[hook.__code__.co_freevars.index("frame")].cell_contents
        frame.recompute_fn = wrap(frame.recompute_fn)


def is_reentrant_checkpoint(function: Any) -> bool:
    """Whether this is the Function behind `checkpoint(use_reentrant=True)`. Its first argument is what it runs."""
    return function is torch.utils.checkpoint.CheckpointFunction


def load_with_graphs(data: bytes) -> tuple[torch.jit.ScriptModule, dict[str, Any]]:
    """A saved script module, and by their full names, the graphs of its methods and of the functions that they call."""
    # The stubs of both are out of date.
    unit: Any = torch._C.CompilationUnit()
    read: Any = torch._C.import_ir_module_from_buffer
    loaded = read(unit, data, None, {}, False)
    graphs = {function.qualified_name.removeprefix("__torch__."): function.graph for function in unit.get_functions()}
    return torch.jit._recursive.wrap_cpp_module(loaded), graphs


def fence_operators(graph: Any) -> None:
    """Put a node with a side effect after each tensor operator, so that the optimiser can't group operators."""
    pending = [graph]
    while pending:
        for node in list(pending.pop().nodes()):
            pending += node.blocks()
            if node.kind().startswith("aten::") and any("Tensor" in str(value.type()) for value in node.outputs()):
                graph.create("aten::is_grad_enabled").insertAfter(node).output().setType(torch.BoolType.get())


def follow_operator(graph: Any, first: str, second: str) -> None:
    """In a TorchScript graph, pass each result of the operator `first` through `second`, unless it goes there."""
    for node in graph.findAllNodes(first):
        if any(use.user.kind() != second for use in node.output().uses()):
            follower = graph.create(second, [node.output()])
            follower.insertAfter(node)
            follower.output().setType(node.output().type())
            node.output().replaceAllUsesAfterNodeWith(follower, follower.output())


def is_exported(method: Any) -> bool:
    """Whether `method` is marked `@torch.jit.export`."""
    internal = torch._jit_internal
    return isinstance(method, types.FunctionType) and (
        internal.get_torchscript_modifier(method) is internal.FunctionModifiers.EXPORT
    )


def is_enabled(autocast: torch.autocast) -> bool:
    return bool(autocast._enabled)


def python_class(module: torch.nn.Module) -> Any:
    """The class that `torch.jit.script` compiled into `module`. None for any other module, and for a loaded one."""
    kind = getattr(vars(module).get("_concrete_type"), "py_class", None)
    return kind if isinstance(kind, type) and not issubclass(kind, torch.jit.ScriptModule) else None


def script_attributes(module: Any) -> dict[str, Any]:
    """The attributes of a script module, which are not in its `__dict__`. Submodules are left out."""
    kind = vars(module).get("_concrete_type") if isinstance(module, torch.nn.Module) else None
    return {name: module._c.getattr(name) for name in kind.get_attributes()} if kind else {}


def python_original(function: Any) -> Any:
    """The Python function that `torch.jit.script` compiled, or None."""
    return getattr(function, "_torchdynamo_inline", None)
