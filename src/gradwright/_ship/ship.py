"""`gw.ship`, `gw.script` and `gw.export`."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from .._capture.purpose import Purpose
from .._capture.python.cached import caches_kept_empty
from .._findings import codes
from .._findings.errors import GradwrightError, Mismatch, Unsupported
from .._formats.onnx import extra
from .._formats.table import EXPORTED, FORMATS, ONNX, TORCHSCRIPT, Format
from .._objects.functions import uncompiled
from .._objects.members import modules_of, places_of
from .._objects.state import neutral_context
from .._report.progress import report
from .._support import changes_explained, require_torch
from .._torch_private.library import never_compiling
from .._torch_private.modules import module_parts
from .conversion.arguments import check_options, examples_from, model_as_written, stand_ins_from
from .conversion.attempts import Attempts, Candidate
from .conversion.common import WRONG_STAND_IN
from .files import RECORDS, serialised, target_path, write
from .shipment import Shipment, to_record

_COLLECT_EVERY = 50_000


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has asked for, besides the model and its inputs."""

    kwargs: dict[str, Any] | None = None
    backend: str = "auto"
    order: int = 1
    vjp: bool = False
    state: Sequence[str] = ()
    dynamic_shapes: Any = None
    replace: Any = None
    inline: bool = False
    shares_parameters: bool = False

    def purpose(self, kind: Format) -> Purpose:
        autograd = kind is not ONNX and not self.vjp
        gradients = self.vjp or (autograd and self.order > 0)
        in_torch, modes, stand_ins = kind is not ONNX, kind is TORCHSCRIPT, stand_ins_from(self.replace)
        return Purpose(gradients, self.order > 1, autograd, in_torch, modes, self.shares_parameters, stand_ins)

    def check(self, kind: Format) -> None:
        check_options(self.backend, self.order, self.vjp, self.state)
        if kind is TORCHSCRIPT and (self.vjp or self.state):
            message = f"{'vjp' if self.vjp else 'state'} is for .pt2 and .onnx"
            raise Unsupported(codes.USAGE(message, help="Leave it out: a .pt file has autograd, and keeps its state."))
        if kind is TORCHSCRIPT and self.dynamic_shapes is not None:
            advice = "Leave it out: a .pt file keeps every size free that it can."
            raise Unsupported(codes.USAGE("dynamic_shapes is for .pt2 and .onnx", help=advice))
        if not isinstance(self.inline, bool):
            raise GradwrightError(
                codes.USAGE(f"`inline` is a {type(self.inline).__name__}", help="Give True or False.")
            )
        if self.inline and kind is not ONNX:
            raise Unsupported(codes.USAGE("inline is for .onnx", help="Leave it out: only ONNX has named nodes."))
        if self.vjp and self.order == 0:
            raise Unsupported(
                codes.USAGE("`vjp` asks for gradients, and order=0 for none", help="Leave one of them out.")
            )
        if self.backend == "python" and kind is ONNX:
            advice = "Ship to .pt or .pt2, or write the Function with torch operations."
            raise Unsupported(codes.USAGE("an ONNX engine can't run a Function's Python", help=advice))
        if self.order > 1 and (self.vjp or kind is ONNX):
            advice = "Take the other derivatives in the model, with torch.autograd.grad."
            raise Unsupported(codes.USAGE(f"`order` is {self.order}, and this file has no autograd", help=advice))
        if isinstance(self.dynamic_shapes, str | int | float | torch.Tensor):
            message = f"`dynamic_shapes` is a {type(self.dynamic_shapes).__name__}"
            raise GradwrightError(codes.USAGE(message, help="Give a dict or a tuple, as torch.export.export takes."))


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Converting makes millions of small objects, and Python would search all of them for cycles again and again."""
    first, *others = gc.get_threshold()
    if not 0 < first < _COLLECT_EVERY:
        yield
        return
    gc.set_threshold(_COLLECT_EVERY, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


@changes_explained()
def _convert(
    model: Any, inputs: Any, kind: Format, options: Options, verify: Callable[[Candidate], Shipment]
) -> tuple[Candidate, Shipment]:
    """The first conversion that passes `verify`. Each format's code is imported only when it is used."""
    options.check(kind)
    require_torch("ship")
    model, purpose, attempts = model_as_written(model), options.purpose(kind), Attempts(verify)
    with neutral_context(own_hooks=False), never_compiling(), caches_kept_empty(), _collecting_rarely():
        examples = examples_from(model, inputs, options.kwargs)
        if kind is TORCHSCRIPT:
            from .conversion.scripted import to_script

            to_script(model, examples, options.backend, options.order, purpose, attempts)
        else:
            from .._formats.exported.forward import Target
            from .conversion.state import with_state

            model, examples = with_state(model, examples, options.state, options.vjp)
            target = Target(options.vjp, options.dynamic_shapes)
            if kind is ONNX:
                from .conversion.onnx import to_onnx

                to_onnx(model, examples, target, purpose, attempts, options.inline)
            else:
                from .conversion.exported import to_program

                to_program(model, examples, options.backend, options.order, target, purpose, attempts)
    try:
        return attempts.outcome()
    except Mismatch as mismatch:
        if not purpose.stand_ins:
            raise
        raise Mismatch(*(dataclasses.replace(each, help=WRONG_STAND_IN) for each in mismatch.findings)) from None


def _in_this_process(model: Any, inputs: Any, kind: Format, options: Options) -> tuple[Any, Shipment]:
    """A converted model whose saved bytes have been loaded and verified here."""

    def verify(candidate: Candidate) -> Shipment:
        report("Comparing with eager")
        return candidate.shipment(Path(), candidate.oracle.verify_saved(kind, serialised(candidate.result, kind)))

    candidate, shipment = _convert(model, inputs, kind, dataclasses.replace(options, shares_parameters=True), verify)
    return candidate.result, shipment


def script(
    model: Any,
    inputs: Any,
    *,
    kwargs: dict[str, Any] | None = None,
    backend: str = "auto",
    order: int = 1,
    replace: Mapping[Any, Any] | None = None,
) -> torch.jit.ScriptModule:
    """Like `torch.jit.script`, with every Function's gradient inside. The arguments are those of `ship`.

    The result shares its parameters and buffers with `model`, and has been compared with eager in this process. Stock
    `.save()` writes it; `gw.save` also writes its native operators, if it has any.
    """
    from .._formats.torchscript.loaded import guarded

    module: torch.jit.ScriptModule
    module, shipment = _in_this_process(model, inputs, TORCHSCRIPT, Options(kwargs, backend, order, replace=replace))
    model = uncompiled(model)
    places = places_of(model)
    for first, original in modules_of(model):
        parts = module_parts(original)
        for copy in (functools.reduce(getattr, path, module) for path in places[first]):
            for name, tensor in {**parts.parameters, **parts.buffers}.items():
                if tensor is not None and hasattr(copy, name) and name not in parts.non_persistent:
                    setattr(copy, name, tensor)
    module = guarded(module, shipment.method == "traced")
    RECORDS[module] = to_record(shipment)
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
    replace: Mapping[Any, Any] | None = None,
) -> torch.export.ExportedProgram:
    """Like `torch.export.export`, with every Function's gradient inside. The other arguments are those of `ship`.

    Without `dynamic_shapes`, every size is dynamic that can be. The result shares its parameters and buffers with
    `model`, except the buffers that `model` assigns anew, and has been compared with eager in this process.
    `torch.export.save` writes it; `gw.save` also writes its native operators, if it has any.
    """
    options = Options(kwargs, backend, order, vjp, state, dynamic_shapes, replace)
    program, shipment = _in_this_process(model, inputs, EXPORTED, options)
    RECORDS[program] = to_record(shipment)
    return cast(torch.export.ExportedProgram, program)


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
    dynamic_shapes: Any = None,
    replace: Mapping[Any, Any] | None = None,
    inline: bool = False,
) -> Shipment:
    """Write `model` to a file that has its custom gradients inside, and verify that file in a fresh process.

    Args:
        model: An `nn.Module` or a function. It is left as it was.
        inputs: A tuple of positional arguments, a lone tensor, or a list of tuples for several examples.
        path: Ends in `.pt`, `.pt2` or `.onnx`. On any failure, what was there is untouched.
        kwargs: Keyword arguments, for every example.
        backend: "portable" for stock operators, "native" for generated C++, or "auto" for portable where it is exact.
            With "python", the file runs each Function's own code, and needs it to load.
        order: The highest derivative to verify. With 0, no backward is recorded, and a gradient through one raises.
        vjp: The file also takes a cotangent for each floating-point output, and also returns a gradient for each input
            that requires one in the example. Not for `.pt`.
        state: Tensors that the model keeps from call to call, named as in its `state_dict`. The file takes them after
            the model's positional arguments, and returns their new values after its outputs. Not for `.pt`.
        dynamic_shapes: Which sizes must be free and which fixed, as `torch.export.export` takes it. Not for `.pt`.
        replace: Maps a Function, function, method or module class to a stand-in that is recorded in its place. The
            file is still compared with the unchanged model.
        inline: The file has no named nodes, which some engines can't open. Only for `.onnx`.

    Raises:
        Unsupported: The file could not have matched eager PyTorch. Its findings list every reason.
        Mismatch: The file did not match eager PyTorch.
    """
    target = target_path(path)
    if target.suffix == ".pt" and any("\ud800" <= c <= "\udfff" for c in str(target.absolute())):
        message = f"torch.jit.load can't open {target.absolute()}, since that path isn't UTF-8"
        raise GradwrightError(codes.FILE(message, help="Choose another path."))
    kind = FORMATS[target.suffix]
    if kind is ONNX:
        extra.require()

    def write_if_verified(candidate: Candidate) -> Shipment:
        shipments = []

        def record_for(draft: Path) -> dict[str, Any]:
            if candidate.in_pieces is None:
                report("Verifying in a fresh process")
                verified = candidate.oracle.verify_fresh(draft, candidate.libraries)
            else:
                report("Verifying the graph around its plug-in nodes")
                verified = candidate.oracle.verify_here(lambda: candidate.in_pieces)
            shipments.append(candidate.shipment(target, verified))
            return to_record(shipments[0])

        write(candidate.result, target, record_for, candidate.layout)
        return shipments[0]

    options = Options(kwargs, backend, order, vjp, state, dynamic_shapes, replace, inline)
    return _convert(model, inputs, kind, options, write_if_verified)[1]
