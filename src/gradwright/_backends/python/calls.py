"""One way to call a Function, as a string that an operator takes.

The string is part of the graph, so a file says what it needs whoever saved it. `_formats/archive.py` reads it back.
"""

import base64
import io
import itertools
import json
import pickle
from dataclasses import dataclass
from typing import Any

import torch

from ..._capture.signature import Hole
from ..._capture.symbols import Symbolic
from ..._findings import codes
from ..._findings.errors import GradwrightError, summary
from ..._ir.graph import Kind
from . import source
from .call_text import FORMAT, PREFIX, check_importable, described

_local_numbers = itertools.count(1)


@dataclass(frozen=True)
class PythonCall:
    """The operators take one tensor for each hole of `template`, and give one for each hole of `outputs`."""

    function: Any
    template: tuple[Any, ...]
    outputs: Any
    # The holes that forward overwrites, and those that backward never has a gradient for.
    overwritten: tuple[int, ...]
    without_gradient: tuple[int, ...]
    differentiable: tuple[bool, ...]


_KNOWN: dict[str, PythonCall] = {}
_LOCAL: dict[Any, int] = {}


class _Pickler(pickle.Pickler):
    """A pickler that writes no class of ours, so that its bytes outlive any change to those."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is Hole:
            return value.index, value.kind.value
        if issubclass(type(value), torch.Tensor | torch.nn.Module | Symbolic):
            raise pickle.PicklingError(f"it holds a {value.__class__.__name__}, of which a file would have a mere copy")
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Hole:
        return Hole(key[0], Kind(key[1]))


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(value)
    return buffer.getvalue()


def register(call: PythonCall) -> str:
    function = call.function
    fields = {
        "format": FORMAT,
        "module": function.__module__,
        "name": function.__qualname__,
        "code": source.fingerprint(function),
        "local": 0 if source.is_importable(function) else _LOCAL.setdefault(function, next(_local_numbers)),
        "templates": base64.b64encode(pickled((call.template, call.outputs))).decode(),
        "overwritten": call.overwritten,
        "without_gradient": call.without_gradient,
        "differentiable": call.differentiable,
    }
    text = PREFIX + base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()
    _KNOWN[text] = _call_of(function, described(text))
    return text


def _call_of(function: Any, fields: dict[str, Any]) -> PythonCall:
    template, outputs = _Unpickler(io.BytesIO(base64.b64decode(fields["templates"]))).load()
    flags = (tuple(fields[key]) for key in ("overwritten", "without_gradient", "differentiable"))
    return PythonCall(function, template, outputs, *flags)


def load(text: str) -> PythonCall:
    """Imports the Function, whether or not this process knows it already."""
    check_importable([text])
    fields = described(text)
    whole = f"{fields['module']}.{fields['name']}"
    try:
        function = source.named(fields["module"], fields["name"])
        call = _call_of(function, fields)
    except Exception as error:
        message = f"this model runs the Python of {whole}, which can't be imported ({summary(error)})"
        raise GradwrightError(codes.FILE(message, help="Install that code, or put it on PYTHONPATH.")) from error
    if function is None or source.fingerprint(function) != fields["code"]:
        message = f"{whole} {'no longer exists' if function is None else 'has changed since this model was shipped'}"
        raise GradwrightError(codes.FILE(message, help="Use the code that it was shipped with, or ship it again."))
    _KNOWN[text] = call
    return call


def known(text: str) -> PythonCall:
    return _KNOWN.get(text) or load(text)


def as_tensor(kind: Kind, value: Any) -> Any:
    """What an operator takes for a hole."""
    if kind is Kind.TENSOR:
        return value
    if kind is Kind.INTS:
        return torch.tensor(list(value), dtype=torch.int64)
    if kind in (Kind.DTYPE, Kind.DEVICE):
        return torch.scalar_tensor(0, **{kind.value: value})
    return torch.scalar_tensor(value, dtype=NUMBER_DTYPES[kind])


def from_tensor(kind: Kind, tensor: torch.Tensor) -> Any:
    if kind in (Kind.DTYPE, Kind.DEVICE):
        return getattr(tensor, kind.value)
    return tensor if kind is Kind.TENSOR else torch.Size(tensor.tolist()) if kind is Kind.INTS else tensor.item()


NUMBER_DTYPES = {Kind.FLOAT: torch.float64, Kind.INT: torch.int64, Kind.BOOL: torch.bool}
