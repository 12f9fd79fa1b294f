"""The private APIs that describe ATen's operators: their overloads, schemas and Python bindings."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Overload: TypeAlias = torch._ops.OpOverload
Packet: TypeAlias = torch._ops.OpOverloadPacket
CXX11_ABI = int(torch._C._GLIBCXX_USE_CXX11_ABI)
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
    """`name` has its namespace, as in `quantized::linear`, unless that is ATen's."""

    name: str
    overload: str
    formals: tuple[Formal, ...]
    returns: tuple[str, ...]
    return_names: tuple[str, ...]


@functools.cache
def schema(op: Overload) -> Schema:
    raw: Any = op._schema
    # A library that declares no schema can't say what it writes to. With no result, it must be its arguments.
    writes_all = op.namespace != "aten" and not raw.returns and not raw.is_mutable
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
            a.alias_info.is_write if a.alias_info is not None else writes_all and "Tensor" in str(a.real_type),
        )
        for a in raw.arguments
    )
    types_, names = tuple(str(r.real_type) for r in raw.returns), tuple(r.name for r in raw.returns)
    return Schema(raw.name.removeprefix("aten::"), raw.overload_name, formals, types_, names)


@functools.cache
def overloads(name: str, namespace: str = "aten") -> tuple[Overload, ...]:
    """The overloads of an operator that the dispatcher knows. The others exist only in TorchScript."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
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
    if not isinstance(function, types.BuiltinFunctionType) or function.__name__ == "__new__":
        return False
    homes = [
        getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft", "_sparse")
    ]
    return any(getattr(home, function.__name__, None) == function for home in homes)


def is_tensor_method(function: Any) -> bool:
    """Whether `function` is an unbound C method of tensors, such as `torch.Tensor.add`."""
    return getattr(function, "__objclass__", None) is torch._C.TensorBase
