"""C++ spellings of constants and types."""

import math
from typing import Any

import torch

from ..._findings.finding import Location
from ..._findings.text import printable
from ..._ir.constants import encoded
from ..._ir.graph import Kind

SCALAR_TYPES = {Kind.INT: "int64_t", Kind.FLOAT: "double", Kind.BOOL: "bool", Kind.DTYPE: "int64_t"}
UNBOX = {Kind.INT: "to_int", Kind.FLOAT: "to_float", Kind.BOOL: "to_bool", Kind.DTYPE: "to_int"}
KINDS = {kind: f"gw::Kind::{kind.value.lower()}" for kind in Kind}
KINDS |= {Kind.INT: "gw::Kind::integer", Kind.FLOAT: "gw::Kind::real", Kind.BOOL: "gw::Kind::boolean"}
# Booleans are stored as bytes, which a compiler vectorises where it gives up on arrays of `bool`.
STORAGE_TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "uint8_t"}
STORAGE_TYPES |= {getattr(torch, name): f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")}
HALVES = (torch.float16, torch.bfloat16)
STORAGE_TYPES |= dict.fromkeys(HALVES, "uint16_t")
ELEMENT_TYPES = STORAGE_TYPES | {torch.bool: "bool"} | dict.fromkeys(HALVES, "float")


def string(text: str) -> str:
    safe = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(safe)}"'


def dtype_name(dtype: torch.dtype) -> str:
    return "gw::Dtype::" + ("boolean" if dtype is torch.bool else str(dtype).removeprefix("torch."))


def half_function(dtype: torch.dtype, name: str) -> str:
    return f"gw::{str(dtype).removeprefix('torch.')}::{name}"


def source_comment(location: Location) -> str:
    return "// " + printable(f"{location.brief}: {location.text}")


def record(**fields: str | bool | int | None) -> str:
    """A C++ initialiser. Fields that are None are left at their defaults."""
    given = {
        name: value if isinstance(value, str) else literal(value) for name, value in fields.items() if value is not None
    }
    return "{" + ", ".join(f".{name} = {text}" for name, text in given.items()) + "},"


def literal(constant: Any) -> str:
    constant = encoded(constant)
    if constant is None:
        return "gw::Value()"
    if isinstance(constant, bool):
        return str(constant).lower()
    if isinstance(constant, int):
        return (
            str(constant)
            if abs(constant) < 2**31
            else "INT64_MIN"
            if constant == -(2**63)
            else f"int64_t{{{constant}}}"
        )
    if isinstance(constant, float):
        return (
            repr(constant)
            if math.isfinite(constant)
            else repr(constant).replace("inf", "gw::inf").replace("nan", "gw::nan")
        )
    if isinstance(constant, torch.device):
        return f"gw::device_named({string(str(constant))})"
    return string(constant)
