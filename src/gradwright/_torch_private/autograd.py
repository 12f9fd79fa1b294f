"""The private parts of autograd, torch function modes and dynamo that the doctor looks at."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch._guards
import torch.fx.traceback
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from .changes import torch_release
from .functions import backward_pass, base_of

Node: TypeAlias = Any

# Each is (owner, name): a function that torch looks up by name whenever it needs it.
ENGINE_CALL = (torch.autograd, "_engine_run_backward")
# With anomaly mode on, each new node keeps what this returns. If the node fails, torch iterates over that.
STACK_FORMATTER = (torch.fx.traceback, "format_stack")
# Given dynamo's callback whenever a compiled function is entered, and None when compiling is switched off.
COMPILED_ENTRY = ("torch._dynamo.eval_frame", "_callback_from_stance")

ANOMALY_HINT = (
    "Hint: the backtrace further above shows the operation that failed to compute its gradient. "
    "The variable in question was changed in there or anywhere later. Good luck!"
)
PLAIN_HINT = (
    "Hint: enable anomaly detection to find the operation that failed to compute its gradient, "
    f"with torch.autograd.set_detect_anomaly(True{', check_nan=False' if torch_release() >= (2, 11) else ''})."
)

without_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction


def sequence_number(node: Node) -> int:
    """Larger for a newer node. A leaf's node has the largest possible."""
    return int(node._sequence_nr())


def stack_of(node: Node) -> Any:
    return node.metadata.get("traceback_")


@contextlib.contextmanager
def dead_nodes_readable() -> Iterator[None]:
    """Before torch 2.13 a ctx may outlive its node, and then raises when it is asked for its name or metadata.

    Anomaly mode asks the node whose backward made a failing one, so that error would take the place of the real one.
    """
    base: Any = torch._C._FunctionBase

    def metadata(ctx: Any) -> Any:
        try:
            return base.metadata.__get__(ctx)
        except RuntimeError:
            return {"traceback_": []}

    def name(ctx: Any) -> Any:
        try:
            return base.name(ctx)
        except RuntimeError:
            return type(ctx).__name__

    patches = {"metadata": property(metadata), "name": name} if torch_release() < (2, 13) else {}
    for key, patch in patches.items():
        setattr(BackwardCFunction, key, patch)
    try:
        yield
    finally:
        for key in patches:
            delattr(BackwardCFunction, key)


def function_class(node: Node) -> Any:
    """The Function whose call this node is, or None."""
    return getattr(type(node), "_forward_cls", None)


def is_leaf_node(node: Node) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def node_of(tensor: torch.Tensor) -> Node | None:
    """`grad_fn`, but its base's for a view of overwritten memory: asking that view makes a node, or raises."""
    base = base_of(tensor)
    if base is not None and not tensor.is_inference() and tensor._version:
        return base.grad_fn
    return tensor.grad_fn


@dataclass(frozen=True)
class Saved:
    """A tensor that a node saved, read with no check of its version."""

    name: str
    tensor: torch.Tensor


def is_overwritten(node: Node, saved: Saved) -> bool:
    """A list is unpacked as a whole, so the version in the error says which of it was meant."""
    try:
        getattr(node, "saved_tensors" if function_class(node) else f"_saved_{saved.name}")
    except RuntimeError as error:
        return f"is at version {saved.tensor._version};" in str(error)
    return False


_SAVED_NAMES: dict[type, tuple[str, ...]] = {}


def saved_by(node: Node) -> list[Saved]:
    """Leaves out what is freed, and what hooks have packed: unpacking that would run a checkpoint again."""
    names: tuple[str, ...] | None = ("tensors",) if function_class(node) else _SAVED_NAMES.get(type(node))
    if names is None:
        names = tuple(name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_"))
        _SAVED_NAMES[type(node)] = names
    found = []
    for name in names:
        try:
            slots = getattr(node, f"_raw_saved_{name}")
        except RuntimeError:
            continue
        for raw in slots if isinstance(slots, tuple) else (slots,):
            if raw is not None and raw.unpack_hook is None and isinstance(data := raw.data, torch.Tensor):
                found.append(Saved(name, data))
    return found


def saved_setting(node: Node, name: str) -> Any:
    """A plain value that a node saved, such as `exponent` or `training`, or None."""
    return None if hasattr(type(node), f"_raw_saved_{name}") else getattr(node, f"_saved_{name}", None)


def is_recording() -> bool:
    """Whether tensors may be stand-ins, or our own operations would end up in someone's trace."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def norms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._foreach_norm(list(tensors))


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `values()`, this takes an uncoalesced tensor."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def function_modes() -> list[TorchFunctionMode]:
    """This thread's modes, the outermost first."""
    return [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def default_device_mode() -> TorchFunctionMode | None:
    """The mode behind `torch.set_default_device`, which insists on being the outermost."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def pause_profiler(paused: bool) -> None:
    """Keeps this thread's operations out of a running profile."""
    if torch.autograd.profiler._is_profiler_enabled:
        torch._C._autograd._enable_record_function(not paused)


def in_backward() -> bool:
    return backward_pass() != -1


def in_compiler() -> bool:
    """Whether dynamo is compiling. Meanwhile it sets the function modes aside, and a new one would fail its guards."""
    return torch._guards.CompileContext.try_get() is not None


def script_as(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[[], Any]:
    """Have TorchScript take `stand_in` for the built-in `original`. Returns the way to undo that."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(stand_in)] = table[id(original)]
    return functools.partial(table.pop, id(stand_in))


def hook_table(handle: Any) -> Any:
    """The dict that a hook's handle would remove it from, or None if that is gone."""
    return handle.hooks_dict_ref()
