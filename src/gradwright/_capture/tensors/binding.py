"""Finds the ATen overload that a call from Python means, as PyTorch's argument parser does."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._findings import codes
from ..._ir.graph import Kind
from ..._ir.interpret import call_aten
from ..._objects.state import random_state_preserved
from ..._objects.trees import is_sequence, leaves
from ..._torch_private.operators import Formal, Overload, overloads, schema
from ..recorder import Recorder
from ..sequences import SymIter, SymList, SymSeq
from ..symbols import Maybe, Sym, convert, number_kind, plain_number
from ..text import Text

_ALIASES = {
    "input": "self",
    "x": "self",
    "a": "self",
    "x1": "self",
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
_PLAIN: dict[str, Any] = {"str": str, "Layout": torch.layout, "MemoryFormat": torch.memory_format}
_NUMBERS = {"int": Kind.INT, "SymInt": Kind.INT, "float": Kind.FLOAT, "bool": Kind.BOOL}

# Conversions record nodes, so they wait until the whole call is known to fit.
_Later = Callable[[], Any]


def item(recorder: Recorder, tensor: torch.Tensor) -> Any:
    """`tensor.item()`, whose Python type depends on the dtype."""
    example = recorder.example(tensor)
    if example.is_complex():
        raise recorder.stop(codes.CONSTRUCT, "complex Python numbers can't be recorded")
    if recorder.arg(tensor) in recorder.constants:
        return example.item()
    if example.is_floating_point():
        bool(recorder.fact("is_floating_point", tensor))
        return recorder.fact("item_float", tensor)
    recorder.fact("dtype", tensor).concrete()
    return recorder.fact("item_bool" if example.dtype is torch.bool else "item_int", tensor)


def as_dtype(value: Any) -> Any:
    """`value` as a dtype, or None."""
    return value if isinstance(value, torch.dtype) else _PYTHON_DTYPES.get(value) if type(value) is type else None


def _fit_list(recorder: Recorder, value: Any, inner: str, length: int, lenient: bool) -> _Later | None:
    if type(value) is SymList:
        value = value.items
    if type(value) is SymSeq:
        wanted = ("int", "SymInt") if value.value.kind is Kind.INTS else ("Tensor",)
        if inner in wanted:
            return lambda: value
        value = tuple(value) if lenient and inner == "Optional[Tensor]" else None
    if type(value) is SymIter or type(value) is range:
        value = tuple(value)
    if not is_sequence(value):
        single = _fit(recorder, value, inner, 0, lenient) if inner != "Tensor" and (length or lenient) else None
        return single and (lambda: (single(),) * max(length, 1))
    parts = [_fit(recorder, part, inner, 0, lenient) for part in value]
    return None if None in parts else lambda: tuple(part() for part in parts if part)


def _fit(recorder: Recorder, value: Any, formal: str, length: int, lenient: bool) -> _Later | None:
    """How to pass `value` for a formal of this type, or None. `lenient` allows what loses a type."""
    if formal.startswith("Optional["):
        return (lambda: None) if value is None else _fit(recorder, value, formal[9:-1], length, lenient)
    if formal.startswith("List["):
        return _fit_list(recorder, value, formal[5:-1], length, lenient)
    if formal == "number" or formal in _NUMBERS:
        wanted, kind = _NUMBERS.get(formal), number_kind(value)
        if isinstance(value, torch.Tensor):
            example = recorder.example(value)
            if not lenient or example.numel() != 1 or (wanted is Kind.INT and example.is_floating_point()):
                return None
            return lambda: item(recorder, value) if wanted is None else convert(item(recorder, value), wanted)
        if kind is None:
            return None
        exact = wanted in (None, kind) or (wanted is Kind.FLOAT and kind is Kind.INT)
        return (lambda: convert(value, wanted or kind)) if exact or (lenient and kind is not Kind.FLOAT) else None
    if formal.startswith("__torch__.torch.classes.quantized."):
        return (lambda: value) if recorder.takes_packed_weights and type(value) is torch.ScriptObject else None
    if formal == "ScalarType":
        return None if as_dtype(value) is None else lambda: as_dtype(value)
    if formal == "Device" and isinstance(value, str | torch.device):
        return lambda: torch.device(value) if isinstance(value, str) else value
    fits = isinstance(value, torch.Tensor) if formal == "Tensor" else isinstance(value, _PLAIN.get(formal, ()))
    return (lambda: value) if fits else None


def arrange(formals: Sequence[Formal], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """One argument per formal, or None. A formal stands for its own default."""
    positional = [formal for formal in formals if not formal.keyword_only]
    if positional and positional[-1].type in ("List[int]", "List[SymInt]") and len(args) > len(positional):
        args = [*args[: len(positional) - 1], tuple(args[len(positional) - 1 :])]
    if len(args) > len(positional):
        return None
    given = {formal.name: arg for formal, arg in zip(positional, args, strict=False)}
    names, outs = {formal.name for formal in formals}, [formal.name for formal in formals if formal.is_out]
    for key, value in kwargs.items():
        if key == "out":
            targets = value if is_sequence(value) else (value,)
            if len(targets) != len(outs):
                return None
            given.update(zip(outs, targets, strict=True))
            continue
        name = key if key in names else _ALIASES.get(key, key)
        if name not in names or name in given:
            return None
        given[name] = value
    if any(formal.name not in given and not formal.has_default for formal in formals):
        return None
    return [given.get(formal.name, formal) for formal in formals]


def _fit_all(recorder: Recorder, formals: Sequence[Formal], values: list[Any], lenient: bool) -> list[Any] | None:
    parts = {
        index: _fit(recorder, value, formal.type, formal.length, lenient)
        for index, (formal, value) in enumerate(zip(formals, values, strict=True))
        if value is not formal
    }
    if None in parts.values():
        return None
    return [part() if (part := parts.get(index)) else formal.default for index, formal in enumerate(formals)]


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_plain, value))
    return value.concrete() if type(value) in (Maybe, Text) else plain_number(value)


def try_call(
    recorder: Recorder, candidates: Sequence[Overload], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any] | None:
    """Record the first of `candidates` that takes these arguments, and return its results."""
    args = [_plain(arg) for arg in args]
    kwargs = {key: _plain(value) for key, value in kwargs.items() if value is not None or key not in ("out", "names")}
    if kwargs.get("generator", 0) is None:
        del kwargs["generator"]
    with recorder.watch(False):
        for lenient, op in itertools.product((False, True), candidates):
            formals = schema(op).formals
            values = arrange(formals, args, kwargs)
            if values is not None and (holders := _fit_all(recorder, formals, values, lenient)) is not None:
                return _named(op, recorder.aten(op, _with_default_dtype(recorder, op, holders)))
    return None


def _with_default_dtype(recorder: Recorder, op: Overload, holders: list[Any]) -> list[Any]:
    """Spell the default dtype out where it decides the result. It won't be set in the process that loads the file."""
    default, formals = torch.get_default_dtype(), schema(op).formals
    if default is torch.float32 or any(formal.written for formal in formals):
        return holders
    examples = recorder.example(holders)
    if any(leaf is default or getattr(leaf, "dtype", None) is default for leaf in leaves(examples)):
        return holders
    if any(formal.name == "dtype" and given is not None for formal, given in zip(formals, holders, strict=True)):
        return holders
    with random_state_preserved():
        if getattr(call_aten(op, examples), "dtype", None) is not default:
            return holders
    if any(formal.name == "dtype" for formal in formals):
        return [default if formal.name == "dtype" else given for formal, given in zip(formals, holders, strict=True)]
    # Integers or a mask, promoted by a float or by a function such as `sqrt`.
    pairs = zip(formals, holders, strict=True)
    return [
        call(recorder, "to", h, default) if f.name in ("self", "other") and torch.is_tensor(h) else h for f, h in pairs
    ]


def _named(op: Overload, results: list[Any]) -> list[Any]:
    """Several results as the one tuple that Python gets."""
    if len(results) < 2:
        return results or [None]
    kind = getattr(torch.return_types, schema(op).name, tuple) if all(schema(op).return_names) else tuple
    return [kind(results)]


def call(recorder: Recorder, name: str, *args: Any, **kwargs: Any) -> Any:
    """Record `aten::name`."""
    results = try_call(recorder, overloads(name), args, kwargs)
    if results is None:
        raise no_overload(recorder, name, args, kwargs)
    return results[0]


def no_overload(recorder: Recorder, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> BaseException:
    if any(isinstance(value, torch.Generator) for value in kwargs.values()):
        return recorder.stop(codes.CONSTRUCT, "a torch.Generator can't be saved", "Draw from the default generator.")
    kinds = [(type(arg.example) if type(arg) is Sym else type(arg)).__name__ for arg in args]
    listed = ", ".join([*kinds, *(f"{key}=..." for key in kwargs)])
    return recorder.stop(codes.CONSTRUCT, f"no ATen operator corresponds to {name}({listed})")
