"""Keeps users' pickles working while our private modules move.

A pickle names each class and function by its module. Ours name only `rebuild` and `by_name` in this module, and the
public exceptions, so none of those may ever move. The first release wrote private modules' names, and `install` gives
those that are gone a stand-in.
"""

import dataclasses
import importlib
import sys
import types
from typing import Any

# Where each thing that a pickle may name is today.
_HOMES = {
    "Finding": "._findings.finding",
    "Late": "._contract.late",
    "Location": "._findings.finding",
    "NamedCallable": "._capture.named",
    "Naming": "._capture.named",
    "Op": "._compile.op",
    "Record": "._formats.loaded.records",
    "Shipment": "._ship.shipment",
    "ShippedFunction": "._ship.shipment",
    "Verification": "._ship.shipment",
    "_marked": "._capture.named",
    "compile": "._compile.fallback",
    "op": "._capture.named",
}
# The modules that are gone, with what the first release's pickles name in each.
_FORMER_MODULES = {
    "_late": ("Late",),
    "_named": ("NamedCallable", "Naming", "_marked"),
    "_op": ("Op", "_decorated"),
    "_shipment": ("Shipment", "ShippedFunction", "Verification"),
}


def _find(name: str) -> Any:
    return getattr(importlib.import_module(_HOMES[name], __package__), name)


def rebuild(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What a pickle calls to make one of our objects again."""
    return _find(name)(*args, **options)


def by_name(module: str, name: str) -> Any:
    """What a pickle calls to find a decorator's result, which has taken the name of what it decorates."""
    return getattr(importlib.import_module(module), name)


def as_call(name: str, /, *args: Any, **options: Any) -> tuple[Any, ...]:
    """The result of `__reduce__` for an object that `name(*args, **options)` makes again."""
    return rebuild, (name, args, options)


def as_fields(record: Any) -> tuple[Any, ...]:
    """`__reduce__` for a dataclass."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return as_call(type(record).__name__, **fields)


def pickled(compiled: Any, original: Any, backend: str) -> tuple[Any, ...]:
    """`__reduce__` for what `gw.compile` made of `original`. A decorator's result has taken the original's name."""
    module, name = getattr(original, "__module__", ""), getattr(original, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is compiled:
        return by_name, (module, name)
    return as_call("compile", original, backend=backend)


class _FormerModule(types.ModuleType):
    """A stand-in that imports nothing until a pickle asks it for a name."""

    def __getattr__(self, name: str) -> Any:
        if name not in _FORMER_MODULES[self.__name__.rpartition(".")[2]]:
            raise AttributeError(name)
        return by_name if name == "_decorated" else _find(name)


def install() -> None:
    for name in _FORMER_MODULES:
        sys.modules[f"{__package__}.{name}"] = _FormerModule(f"{__package__}.{name}")
