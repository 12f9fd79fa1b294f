"""`gw.ship` and `gw.script`."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from . import _torch_private as private
from ._backends.choice import check_backend
from ._capture.members import modules_of, places_of
from ._capture.model_recording import Example
from ._capture.python.calls import uncompiled
from ._capture.signature import is_ordinary
from ._conversion import Conversion, convert_model
from ._files import RECORDS, target_path, writing
from ._findings import codes
from ._findings.errors import GradwrightError, Mismatch, Unsupported
from ._findings.finding import method_at
from ._progress import report
from ._shipment import Shipment, to_record
from ._state import neutral_context
from ._trees import leaves


def _examples(model: Any, inputs: Any, kwargs: dict[str, Any] | None) -> list[Example]:
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise GradwrightError(codes.USAGE(f"the model is {given}", help="Pass an nn.Module or a function."))
    several = inputs if type(inputs) is list else [inputs]
    if not several or not all(
        isinstance(item, tuple) or (item is inputs and torch.is_tensor(item)) for item in several
    ):
        advice = "Pass a tuple of positional arguments, or a list of such tuples for several examples."
        raise GradwrightError(codes.USAGE(f"`inputs` is a {type(inputs).__name__} that isn't understood", help=advice))
    examples = [Example((item,) if torch.is_tensor(item) else tuple(item), dict(kwargs or {})) for item in several]
    for leaf in leaves([(example.args, example.kwargs) for example in examples]):
        if not (is_ordinary(leaf) if torch.is_tensor(leaf) else type(leaf) in (int, float, bool, str, type(None))):
            where = method_at(model)
            raise Unsupported(
                codes.SIGNATURE(f"an input is a {type(leaf).__name__} that TorchScript can't take", where)
            )
    return examples


def _as_written(model: Any) -> Any:
    """The original of a compiled model."""
    model = uncompiled(model)
    for path, module in modules_of(model):
        if uncompiled(module) is not module:
            message = f"`{'.'.join(path)}` is a result of gw.compile, and can't be shipped as a part of another model"
            advice = "Put the original module in its place. gw.compile of the whole model can be shipped."
            raise Unsupported(codes.USAGE(message, method_at(uncompiled(module)), help=advice))
    return model


def _convert(model: Any, inputs: Any, kwargs: dict[str, Any] | None, backend: str, order: int) -> Conversion:
    check_backend(backend)
    if type(order) is not int or order < 1:
        raise GradwrightError(codes.USAGE(f"`order` is {order!r}", help="Give the highest derivative, from 1 up."))
    with neutral_context(own_hooks=False):
        return convert_model(model, _examples(model, inputs, kwargs), backend, order)


def _shipment(conversion: Conversion, path: Path) -> Shipment:
    converted = conversion.converted
    return Shipment(path, converted.method, conversion.functions, tuple(converted.assumptions), conversion.verified)


def script(
    model: Any, inputs: Any, *, kwargs: dict[str, Any] | None = None, backend: str = "auto", order: int = 1
) -> torch.jit.ScriptModule:
    """Like `torch.jit.script`, with every Function's gradient inside. The arguments are those of `ship`.

    The result shares its parameters and buffers with `model`, and has been compared with eager in this process. Stock
    `.save()` writes it; `gw.save` also writes its native operators, if it has any.
    """
    model = _as_written(model)
    conversion = _convert(model, inputs, kwargs, backend, order)
    module: torch.jit.ScriptModule = conversion.converted.module
    places = places_of(model)
    for first, original in modules_of(model):
        parts = private.module_parts(original)
        for copy in (functools.reduce(getattr, path, module) for path in places[first]):
            for name, tensor in {**parts.parameters, **parts.buffers}.items():
                if tensor is not None and hasattr(copy, name) and name not in parts.non_persistent:
                    setattr(copy, name, tensor)
    RECORDS[module] = to_record(_shipment(conversion, Path()))
    return module


def ship(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: dict[str, Any] | None = None,
    backend: str = "auto",
    order: int = 1,
    vjp: bool = False,
) -> Shipment:
    """Write `model` to a file that has its custom gradients inside, and verify that file in a fresh process.

    Args:
        model: An `nn.Module` or a function. It is left as it was.
        inputs: A tuple of positional arguments, a lone tensor, or a list of tuples for several examples.
        path: Ends in `.pt`. On any failure, what was there is untouched.
        kwargs: Keyword arguments, for every example.
        backend: "portable" for stock operators, "native" for generated C++, or "auto" for portable where it is exact.
        order: The highest derivative to verify.
        vjp: For formats without autograd. TorchScript has it, so this must be false.

    Raises:
        Unsupported: The file could not have matched eager PyTorch. Its findings list every reason.
        Mismatch: The file did not match eager PyTorch.
    """
    target = target_path(path)
    if vjp:
        raise Unsupported(
            codes.USAGE("vjp is for formats without autograd", help="Leave it out: a .pt file has autograd.")
        )
    model = _as_written(model)
    conversion = _convert(model, inputs, kwargs, backend, order)
    shipment = _shipment(conversion, target)
    with writing(conversion.converted.module, to_record(shipment), target) as staged:
        report("Verifying in a fresh process")
        if conversion.oracle.verify_fresh(staged) != shipment.verified:
            raise Mismatch(codes.MISMATCH("the file's guards decide otherwise in a fresh process than in this one"))
    return shipment
