"""`gw.ship`, `gw.script` and `gw.export`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .. import _torch_private as private
from .._findings import codes
from .._findings.errors import GradwrightError, Mismatch, Unsupported
from .._formats.loaded.layout import Layout
from .._formats.onnx import extra
from .._objects.members import modules_of, places_of
from .._objects.state import neutral_context
from .._report.progress import report
from .conversion.arguments import check_options, examples_from, model_as_written
from .conversion.common import Conversion
from .files import RECORDS, target_path, writing
from .shipment import Shipment, to_record


def _scripted(model: Any, inputs: Any, kwargs: dict[str, Any] | None, backend: str, order: int) -> Conversion:
    # Each format's code is imported on use, so that the others outlive `torch.jit`.
    from .conversion.scripted import to_script

    with neutral_context(own_hooks=False):
        return to_script(model, examples_from(model, inputs, kwargs), backend, order)


def _exported(
    model: Any, inputs: Any, kwargs: dict[str, Any] | None, backend: str, order: int, state: Sequence[str], **kind: Any
) -> tuple[Conversion, Layout]:
    from .._formats.exported.program import Target
    from .conversion.exported import to_program
    from .conversion.state import with_state

    target = Target(**kind)
    if backend == "python" and target.foreign:
        advice = "Ship to .pt or .pt2, or write the Function with torch operations."
        raise Unsupported(codes.USAGE("an ONNX engine can't run a Function's Python", help=advice))
    if order > 1 and not target.differentiable:
        message = f"`order` is {order}, and this file has no autograd"
        raise Unsupported(
            codes.USAGE(message, help="Take the other derivatives in the model, with torch.autograd.grad.")
        )
    with neutral_context(own_hooks=False):
        model, examples = with_state(model, examples_from(model, inputs, kwargs), state, target.vjp)
        if target.foreign:
            from .conversion.onnx import to_onnx

            conversion = to_onnx(model, examples, backend, target)
        else:
            conversion = to_program(model, examples, backend, order, target)
    return conversion, target.layouts[-1]


def script(
    model: Any, inputs: Any, *, kwargs: dict[str, Any] | None = None, backend: str = "auto", order: int = 1
) -> torch.jit.ScriptModule:
    """Like `torch.jit.script`, with every Function's gradient inside. The arguments are those of `ship`.

    The result shares its parameters and buffers with `model`, and has been compared with eager in this process. Stock
    `.save()` writes it; `gw.save` also writes its native operators, if it has any.
    """
    from .._formats.torchscript.loaded import guarded

    check_options(backend, order)
    model = model_as_written(model)
    conversion = _scripted(model, inputs, kwargs, backend, order)
    module: torch.jit.ScriptModule = conversion.result
    places = places_of(model)
    for first, original in modules_of(model):
        parts = private.module_parts(original)
        for copy in (functools.reduce(getattr, path, module) for path in places[first]):
            for name, tensor in {**parts.parameters, **parts.buffers}.items():
                if tensor is not None and hasattr(copy, name) and name not in parts.non_persistent:
                    setattr(copy, name, tensor)
    module = guarded(module, conversion.method == "traced")
    RECORDS[module] = to_record(conversion.shipment(Path()))
    return module


def export(
    model: Any,
    inputs: Any,
    *,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    backend: str = "auto",
    order: int = 1,
    vjp: bool = False,
    state: Sequence[str] = (),
) -> torch.export.ExportedProgram:
    """Like `torch.export.export`, with every Function's gradient inside. The other arguments are those of `ship`.

    Without `dynamic_shapes`, every size is dynamic that can be. The result shares its parameters and buffers with
    `model`, except the buffers that `model` assigns anew, and has been compared with eager in this process.
    `torch.export.save` writes it; `gw.save` also writes its native operators, if it has any.
    """
    check_options(backend, order, vjp, state)
    if isinstance(dynamic_shapes, str | int | float | torch.Tensor):
        message = f"`dynamic_shapes` is a {type(dynamic_shapes).__name__}"
        raise GradwrightError(codes.USAGE(message, help="Give a dict or a tuple, as torch.export.export takes."))
    conversion, _ = _exported(
        model_as_written(model), inputs, kwargs, backend, order, state, vjp=vjp, dynamic_shapes=dynamic_shapes
    )
    program: torch.export.ExportedProgram = conversion.result
    RECORDS[program] = to_record(conversion.shipment(Path()))
    return program


def ship(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: dict[str, Any] | None = None,
    backend: str = "auto",
    order: int = 1,
    vjp: bool = False,
    state: Sequence[str] = (),
) -> Shipment:
    """Write `model` to a file that has its custom gradients inside, and verify that file in a fresh process.

    Args:
        model: An `nn.Module` or a function. It is left as it was.
        inputs: A tuple of positional arguments, a lone tensor, or a list of tuples for several examples.
        path: Ends in `.pt`, `.pt2` or `.onnx`. On any failure, what was there is untouched.
        kwargs: Keyword arguments, for every example.
        backend: "portable" for stock operators, "native" for generated C++, or "auto" for portable where it is exact.
            With "python", the file runs each Function's own code, and needs it to load.
        order: The highest derivative to verify.
        vjp: The file also takes a cotangent for each floating-point output, and also returns a gradient for each input
            that requires one in the example. Not for `.pt`.
        state: Tensors that the model keeps from call to call, named as in its `state_dict`. The file takes them after
            the model's positional arguments, and returns their new values after its outputs. Not for `.pt`.

    Raises:
        Unsupported: The file could not have matched eager PyTorch. Its findings list every reason.
        Mismatch: The file did not match eager PyTorch.
    """
    target = target_path(path)
    if target.suffix == ".pt" and any("\ud800" <= c <= "\udfff" for c in str(target.absolute())):
        message = f"torch.jit.load can't open {target.absolute()}, since that path isn't UTF-8"
        raise GradwrightError(codes.FILE(message, help="Choose another path."))
    if target.suffix == ".onnx":
        extra.require()
    check_options(backend, order, vjp, state)
    model, is_onnx, layout = model_as_written(model), target.suffix == ".onnx", None
    if target.suffix != ".pt":
        conversion, layout = _exported(model, inputs, kwargs, backend, order, state, vjp=vjp, foreign=is_onnx)
    elif vjp or state:
        message = f"{'vjp' if vjp else 'state'} is for .pt2 and .onnx"
        raise Unsupported(codes.USAGE(message, help="Leave it out: a .pt file has autograd, and keeps its state."))
    else:
        conversion = _scripted(model, inputs, kwargs, backend, order)
    shipment = conversion.shipment(target)
    with writing(conversion.result, to_record(shipment), target, layout if is_onnx else None) as staged:
        report("Verifying in a fresh process")
        if conversion.oracle.verify_fresh(staged) != shipment.verified:
            raise Mismatch(codes.MISMATCH("the file's guards decide otherwise in a fresh process than in this one"))
    return shipment
