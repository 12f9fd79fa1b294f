"""The private APIs of operators with Python kernels, ours and the user's, and of `torch.compile`'s wrappers."""

import contextlib
import inspect
import re
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

from .operators import Overload, direct_call, is_composite


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Operators skip their autograd kernels."""
    guard: contextlib.AbstractContextManager[Any] = torch._C._AutoDispatchBelowAutograd()
    return guard


def is_traced(tensors: Sequence[Any]) -> bool:
    """Whether any of `tensors` only stands for one, or a tracer is recording."""
    stand_ins = torch._subclasses.FakeTensor | torch._subclasses.functional_tensor.FunctionalTensor
    recording = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return recording or any(isinstance(tensor, stand_ins) for tensor in tensors)


def outside_tracing() -> contextlib.AbstractContextManager[Any]:
    """New tensors are real ones, and nothing is recorded."""
    disabled: contextlib.AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return disabled


def _autocast_dtypes(definition: Any) -> list[torch.dtype | None]:
    if hasattr(definition, "_autocast_dtype"):
        return list(definition._autocast_dtype.values())
    return [definition._autocast_cpu_dtype, definition._autocast_cuda_dtype]


def autograd_parts(op: Overload) -> tuple[Any, Any] | None:
    """The `setup_context` and backward of a `torch.library.custom_op`, either of which may be None."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    if definition is None or any(_autocast_dtypes(definition)):
        return None
    return definition._setup_context_fn, definition._backward_fn


def operator_of(value: Any) -> Overload | None:
    """The operator behind the result of `torch.library.custom_op`."""
    return value._opoverload if type(value) is torch._library.custom_ops.CustomOpDef else None


def depends_on_device(op: Overload) -> bool:
    """Whether a device has a kernel of its own for `op`."""
    keys = [prefix + device for prefix in ("", "Autograd") for device in ("CPU", "CUDA", "MPS", "XPU")]
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def has_own_autograd(op: Overload, device: torch.device) -> bool:
    """Whether the first kernel that a call runs is also the one that gives `op` its gradient."""
    name = device.type.upper()

    def has(key: str) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    return has("Autograd") or has(f"Autograd{name}") or (is_composite(op) and not has(name))


class _Entered(BaseException):
    """Ends a call as soon as it has shown which function it runs."""


def python_kernel(
    op: Overload, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device, *, with_autograd: bool
) -> types.FunctionType | None:
    """The Python function that a call of `op` runs first, with or below autograd. None if that kernel is C++.

    PyTorch keeps that function where Python can't ask for it. So this starts a call, and looks at its first frame.
    """
    entered: list[types.FunctionType] = []

    def look(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call":
            entered.append(_function_of(frame))
            raise _Entered

    call, before = direct_call(op), sys.getprofile()
    level = contextlib.nullcontext() if with_autograd else below_autograd()
    with torch._C.DisableTorchFunction(), level, contextlib.suppress(_Entered):
        try:
            sys.setprofile(look)
            call(*args, **kwargs)
        finally:
            sys.setprofile(before)
    kernel = entered[0] if entered else None
    if kernel is None or kernel.__globals__ is not vars(torch._library.custom_ops):
        return kernel
    # This one only checks the results of the user's.
    definition = torch._library.custom_ops.OPDEFS[op.name()]
    wrapper = without_dynamo(definition._backend_fns.get(device.type) or definition._backend_fns[None])
    return None if definition._disabled_kernel else inspect.getclosurevars(wrapper).nonlocals["fn"]


def _function_of(frame: types.FrameType) -> types.FunctionType:
    """A copy of the function that has just been entered. Its defaults are the arguments that it has there."""
    code, variables = frame.f_code, frame.f_locals
    cells = tuple(
        types.CellType(variables[name]) if name in variables else types.CellType() for name in code.co_freevars
    )
    given = [variables[name] for name in code.co_varnames[: code.co_argcount]]
    defaults = tuple(None if isinstance(value, torch.Tensor) else value for value in given)
    function = types.FunctionType(code, frame.f_globals, code.co_name, defaults, cells)
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    function.__kwdefaults__ = {name: variables[name] for name in keywords}
    return function


def loaded_libraries() -> list[str]:
    """The paths that `torch.ops.load_library` has been given."""
    return sorted(torch.ops.loaded_libraries)


def without_dynamo(function: Any) -> Any:
    """The function that `torch.compile` or `torch.compiler.disable` has wrapped, or else `function`.

    Its first use in a process also wraps two methods of `nn.Module`, to keep a table of all new modules.
    """
    own = vars(function) if type(function) is types.FunctionType else {}
    # A decorator around the wrapper may have copied that attribute.
    if "_torchdynamo_orig_callable" in own and function.__globals__.get("__name__") == "torch._dynamo.eval_frame":
        return own["_torchdynamo_orig_callable"]
    if type(function) is types.FunctionType and function.__qualname__.startswith("install_generation_tagging_init."):
        return inspect.getclosurevars(function).nonlocals[function.__name__.removeprefix("patched_")]
    is_lazy = "__wrapped__" in own and function.__globals__.get("__name__") in (
        "torch._compile",
        "torch._dynamo.external_utils",
    )
    return own["__wrapped__"] if is_lazy and function.__code__.co_name == "inner" else function


def is_compiled_by_dynamo(function: Any) -> bool:
    """Whether `torch.compile` has made `function`, which `torch.compiler.disable` would wrap alike."""
    own = vars(function) if type(function) is types.FunctionType else {}
    return "_torchdynamo_orig_callable" in own and not own.get("_torchdynamo_disable")


def never_compiling() -> contextlib.AbstractContextManager[Any]:
    """Whatever `torch.compile` has wrapped runs as it is. Nothing has been, if its machinery isn't imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def is_compiled(op: Overload) -> bool:
    """Whether every kernel that a call of `op` may run is C++, so that loading its library is enough to run it."""
    lines = [line for line in torch._C._dispatch_dump(op.name()).splitlines() if "registered at" in line]
    kernels = [line for line in lines if not line.startswith(("debug", "Meta"))]
    return bool(kernels) and not any(re.search(r"registered at (.*\.py|<.*>|/dev/null):", line) for line in kernels)


def is_torchs_own(op: Overload) -> bool:
    """Whether `op` comes with PyTorch, as those in `quantized::` do."""
    return re.search(r"registered at \S*/aten/src/ATen/", torch._C._dispatch_dump(op.name())) is not None


def is_functorch_query(function: Any) -> bool:
    """Whether `function` asks if a tensor is one of those that `torch.func` makes."""
    names = ("is_functorch_wrapped_tensor", "is_batchedtensor", "is_gradtrackingtensor", "is_legacy_batchedtensor")
    return any(function is getattr(torch._C._functorch, name) for name in names)
