"""The built-in and library functions that must see symbolic values as they are, or that capture answers itself.

Each takes the machine first. One that returns `NotImplemented` leaves the call to the real function.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from ..._findings import codes
from ..._ir.graph import Kind
from ..._ir.primitives import MATH
from ..._objects.state import MISSING
from ..._objects.trees import leaves
from ..._torch_private.library import without_dynamo
from ..._torch_private.modes import CONTEXT_QUERIES, is_enabled
from ..sequences import SymSeq
from ..symbols import Sym, Symbolic, common_kind, compute, convert, extreme, negate, number_kind
from ..tensors import autograd, creation
from ..text import spelled
from . import iteration, stand_ins
from .attributes import Attributes, present
from .overrides import hand_over, overriders

Handler = Callable[..., Any]
# Calls whose only effect is on the terminal. They are left out, and their arguments aren't evaluated.
OUTPUT = (print, warnings.warn, logging.debug, logging.info, logging.warning, logging.error)


@dataclass(frozen=True)
class Mode:
    """What `torch.no_grad()` and its kin give to a `with` statement. A `grad` of None is the caller's mode."""

    grad: bool | None = None
    sets_grad: bool = False
    # Whether it also acts with no `with`.
    is_immediate: bool = False


def _min_max(name: str, m: Attributes, *args: Any, **options: Any) -> Any:
    items = list(args) if len(args) > 1 else list(args[0]) if isinstance(args[0], tuple | list) else []
    if len(items) == 2 and not options and all(isinstance(item, torch.Tensor) for item in items):
        return m.interpret_stand_in(stand_ins.smaller if name == "min" else stand_ins.larger, *items)
    if options or not items or None in map(number_kind, items):
        return NotImplemented
    return extreme(name, *items)


def _cast(kind: Kind, m: Attributes, *args: Any, **options: Any) -> Any:
    if len(args) != 1 or options:
        return NotImplemented
    value = present(args[0])
    if kind is Kind.INT and isinstance(value, torch.Tensor) and m.recorder.example(value).is_floating_point():
        # For its guard: a cast would turn NaN, or a float beyond 64 bits, into some integer.
        whole = convert(m.number(value, "__float__"), kind)
        if type(whole) is not Sym:
            return whole
    value = m.number(value, f"__{kind.value}__")
    return convert(value, kind) if number_kind(value) else NotImplemented


def _math(name: str, m: Attributes, *args: Any) -> Any:
    numbers = [m.number(arg) for arg in args]
    if not any(type(number) is Sym for number in numbers):
        return NotImplemented
    x, *more = (convert(number, Kind.FLOAT) for number in numbers)
    if name == "log" and more:
        return compute("log", x) / compute("log", *more)
    derived: dict[str, Callable[[], Any]] = {
        "isnan": lambda: x != x,
        "isinf": lambda: abs(x) == math.inf,
        "isfinite": lambda: abs(x) < math.inf,
        "fabs": lambda: abs(x),
    }
    return derived[name]() if name in derived else compute(name, x, *more)


def attribute_or(m: Attributes, owner: Any, name: str, *default: Any) -> Any:
    """`getattr`."""
    try:
        return m.load_attribute(owner, spelled(name))
    except AttributeError:
        if not default:
            raise
        return default[0]


def _isinstance(m: Attributes, value: Any, kinds: Any) -> bool:
    value = present(value)
    if isinstance(value, torch.Tensor) and any(type(kind) is type(torch.FloatTensor) for kind in leaves(kinds)):
        creation.legacy_type(m.recorder, value)
    elif isinstance(value, torch.Tensor) and issubclass(torch.nn.Parameter, kinds) != issubclass(torch.Tensor, kinds):
        m.recorder.read_identity("whether a tensor is a Parameter")
    return isinstance(value, kinds)


def _type(m: Attributes, *args: Any) -> Any:
    value = present(args[0])
    return NotImplemented if len(args) > 1 else value.__class__ if isinstance(value, Symbolic) else type(value)


def _super(m: Attributes, *args: Any) -> Any:
    frame = m.frames[-1]
    if not args:
        args = m.load_name(frame, "__class__"), m.load_name(frame, frame.function.__code__.co_varnames[0])
    return super(*args)


def _size(m: Attributes, sizes: Any = ()) -> Any:
    if type(sizes) is SymSeq:
        return sizes
    sizes = tuple(sizes)
    return m.recorder.prim("ints", sizes, text="a shape") if Sym in map(type, sizes) else torch.Size(sizes)


def _no_autocast(m: Attributes, *args: Any) -> bool:
    m.recorder.guard(negate(m.recorder.prim("autocast_enabled", text="autocast")), "autocast is off")
    return False


def _autocast(m: Attributes, *args: Any, **options: Any) -> Mode:
    if options.get("enabled", args[2] if len(args) > 2 else True):
        m.recorder.refuse(codes.CONSTRUCT, "autocast can't be recorded", "Cast the tensors with .to(dtype).")
    _no_autocast(m)
    return Mode()


def _device_autocast(m: Attributes, enabled: bool = True, *args: Any, **options: Any) -> Mode:
    return _autocast(m, enabled=enabled)


def as_mode(m: Attributes, manager: Any) -> Any:
    """A decorator's context manager was made before the recording began."""
    return _autocast(m, enabled=is_enabled(manager)) if isinstance(manager, torch.autocast) else manager


def _grad_mode(enabled: bool | None, m: Attributes, *args: Any, **options: Any) -> Any:
    if enabled is None:
        wanted = args[0] if args else options["mode"]
        if type(wanted) is Sym and wanted.value in m.recorder.callers_modes:
            return Mode(None, sets_grad=True, is_immediate=True)
        return Mode(bool(wanted), sets_grad=True, is_immediate=True)
    return NotImplemented if args else Mode(enabled, sets_grad=True)


def _variable(m: Attributes, tensor: torch.Tensor, requires_grad: bool = False) -> Any:
    return creation.with_grad(m.recorder, m.tensor_method("detach", tensor), requires_grad)


def _checkpoint(m: Attributes, function: Any = None, *args: Any, **options: Any) -> Any:
    if function is None:
        # From torch 2.14 on, this gives a decorator.
        return functools.partial(functools.partial, torch.utils.checkpoint.checkpoint, **options)
    if (contexts := options.pop("context_fn", None)) is not None:
        kind = type(m.natively(contexts)[0])
        if kind is not contextlib.nullcontext and kind.__module__ != "torch.utils.checkpoint":
            m.recorder.refuse(codes.CONSTRUCT, "this checkpoint's context_fn may change what is computed")
    if options.pop("use_reentrant", True) is not False:
        m.recorder.refuse(codes.CONSTRUCT, "a reentrant checkpoint can't be recorded", "Pass use_reentrant=False.")
    m.leave_out(torch.utils.checkpoint.checkpoint, "checkpointed code keeps its activations")
    own = ("preserve_rng_state", "determinism_check", "debug", "early_stop", "respect_saved_tensors_hooks")
    return m.call(function, args, {key: value for key, value in options.items() if key not in own})


def numpy_on_symbols(m: Attributes, name: str, args: Sequence[Any]) -> Any:
    """NumPy's functions, where people use them on a size for want of `math`."""
    if name == "prod" and len(args) == 1 and isinstance(args[0], tuple | list) and any(type(n) is Sym for n in args[0]):
        return math.prod(args[0])
    if len(args) != 1 or type(args[0]) is not Sym:
        return NotImplemented
    if name in ("floor", "ceil"):
        return convert(getattr(math, name)(args[0]), common_kind(args[0]))
    return _math(name, m, *args) if name in MATH else NotImplemented


def _legacy_tensor(dtype: torch.dtype | None, m: Attributes, *args: Any) -> Any:
    return creation.legacy_new(m.recorder, dtype or torch.get_default_dtype(), None, *args)


def _on_recorder(function: Handler) -> Handler:
    return lambda m, *args, **options: function(m.recorder, *args, **options)


_LEGACY = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "Long": torch.int64}
_LEGACY |= {"Int": torch.int32, "Byte": torch.uint8, "Bool": torch.bool}
_TABLE: list[tuple[Any, Handler]] = [
    *iteration.HANDLERS,
    (type, _type),
    (super, _super),
    (getattr, attribute_or),
    (hasattr, lambda m, owner, name: attribute_or(m, owner, name, _TABLE) is not _TABLE),
    (vars, lambda m, *args: m.load_attribute(args[0], "__dict__") if args else NotImplemented),
    (logging.getLogger, lambda m, *args: logging.getLogger(*args)),
    (setattr, lambda m, owner, name, value: m.store_attribute(owner, spelled(name), value)),
    (delattr, lambda m, owner, name: m.store_attribute(owner, spelled(name), MISSING)),
    (isinstance, _isinstance),
    (bool, lambda m, value=False: m.truth(value)),
    (int, functools.partial(_cast, Kind.INT)),
    (float, functools.partial(_cast, Kind.FLOAT)),
    (min, functools.partial(_min_max, "min")),
    (max, functools.partial(_min_max, "max")),
    *((getattr(math, name), functools.partial(_math, name)) for name in MATH),
    *((getattr(math, name), functools.partial(_math, name)) for name in ("pow", "isnan", "isinf", "isfinite", "fabs")),
    (math.floor, lambda m, x: math.floor(m.number(x))),
    (math.ceil, lambda m, x: math.ceil(m.number(x))),
    *((query, lambda m, *args: False) for query in CONTEXT_QUERIES),
    (torch.overrides.has_torch_function, lambda m, args: bool(overriders(args))),
    (torch.overrides.has_torch_function_unary, lambda m, arg: bool(overriders([[arg]]))),
    (torch.overrides.has_torch_function_variadic, lambda m, *args: bool(overriders([args]))),
    (torch.overrides.handle_torch_function, hand_over),
    (torch.Size, _size),
    (torch.is_tensor, lambda m, value: isinstance(present(value), torch.Tensor)),
    (torch.is_grad_enabled, lambda m: m.recorder.grad_enabled()),
    (torch.is_autocast_enabled, _no_autocast),
    (torch.is_autocast_cpu_enabled, _no_autocast),
    (torch.autocast, _autocast),
    *((home.amp.autocast, _device_autocast) for home in (torch.cpu, torch.cuda)),
    (torch.func.vjp, lambda m, *args, **options: m.interpret_stand_in(stand_ins.vjp, *args, **options)),
    (
        torch.func.grad,
        lambda m, func, argnums=0, has_aux=False: functools.partial(stand_ins.grad, func, argnums, has_aux),
    ),
    (torch.no_grad, functools.partial(_grad_mode, False)),
    (torch.enable_grad, functools.partial(_grad_mode, True)),
    (torch.set_grad_enabled, functools.partial(_grad_mode, None)),
    (warnings.catch_warnings, lambda m, **options: NotImplemented if options.get("record") else Mode()),
    (warnings.simplefilter, lambda m, action, *args, **options: NotImplemented if action == "error" else None),
    (warnings.filterwarnings, lambda m, action, *args, **options: NotImplemented if action == "error" else None),
    (torch.autograd.profiler.record_function, lambda m, *args: Mode()),
    (torch.autograd.forward_ad.unpack_dual, lambda m, t: torch.autograd.forward_ad.UnpackedDualTensor(t, None)),
    (torch.autograd.grad, _on_recorder(autograd.grad)),
    (torch.autograd.backward, _on_recorder(autograd.backward)),
    (torch.autograd.Variable, _variable),
    (torch.utils.checkpoint.checkpoint, _checkpoint),
    (torch.Tensor, functools.partial(_legacy_tensor, None)),
    *((getattr(torch, f"{name}Tensor"), functools.partial(_legacy_tensor, dtype)) for name, dtype in _LEGACY.items()),
]
HANDLERS = {id(without_dynamo(function)): handler for function, handler in _TABLE}
