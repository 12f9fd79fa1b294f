"""From a model's trace to an `ExportedProgram`."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._capture.traces import Example, Trace
from ..._findings.errors import GradwrightError, summary
from ..._ir.graph import Kind
from ..._objects.trees import leaves, plain_containers, tree_map
from ..._torch_private import tracing as private
from ..loaded.layout import LAYOUT, Layout
from ..loaded.survey import layout_of
from .explicit_state import state_names, unwrapped
from .forward import Forward, Target, is_float
from .interface import argument_names, assumed_inputs, eager_output, every_size
from .members import Members
from .mirror import mirror_of
from .replay.attempts import Notes, Retry, unexportable
from .replay.calls import Style


@dataclass
class Exported:
    """An exported program, and what was learnt while it was made."""

    program: torch.export.ExportedProgram
    notes: Notes
    # The model's own.
    assumptions: list[str]
    # A name for each leaf of the arguments, and of the results.
    inputs: list[str]
    outputs: list[str]
    layout: Layout


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export warns about its own insides, and logs errors that it also raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _run_export(mirror: torch.nn.Module, forward: Forward, named: dict[str, Any], keywords: list[str]) -> Any:
    """`named` are all the arguments, with the keywords last."""
    target, count = forward.target, len(named) - len(keywords)

    def method(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, list(args), kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *named)]
    vars(method)["__signature__"] = inspect.Signature(parameters)
    type(mirror).forward = method
    shapes = every_size(named, forward.runs_in_torch) if target.dynamic_shapes is None else target.dynamic_shapes
    args, kwargs = tuple(named.values())[:count], {name: named[name] for name in keywords}
    # Export prints its half-made graph before some errors, which a later attempt may get past.
    unprinted = contextlib.redirect_stderr(io.StringIO())
    with quietly(), unprinted, private.any_size(), private.portable_kernels(), torch.no_grad():
        return torch.export.export(mirror, args, kwargs, dynamic_shapes=shapes or None)


def _blank(leaf: Any) -> Any:
    """The example is stored in the file, and its values are no part of the model."""
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device) if isinstance(leaf, torch.Tensor) else leaf


def export_trace(
    model: Any, trace: Trace, example: Example, style: Style, target: Target, kind: type[Forward]
) -> Exported:
    """`example` is that of `trace`, perhaps with other sizes. Raises `Unsupported`."""
    members, notes, (inner, depth) = Members(model, trace), Notes(), unwrapped(model)
    cotangents = list(filter(is_float, leaves(eager_output(model, example)))) if target.vjp else []
    names = argument_names(model, example, len(cotangents))
    given = dict(zip(names, [*example.args, *cotangents], strict=True)) | example.kwargs
    # A file that names a class of the user's would need that class to load.
    named = plain_containers(tree_map(_blank, given))
    refusal: GradwrightError | None = None
    while True:
        notes = replace(notes, assumptions={})
        forward = kind(members, example, style, target, notes)
        mirror = mirror_of(inner, members.buffers(), members.assigned_paths())
        try:
            program = _run_export(mirror, forward, named, list(example.kwargs))
            break
        except Retry:
            continue
        except GradwrightError as error:
            # A size that comes from such a number is unknown to export, even if only other inputs would change it.
            if refusal or all(param.kind is Kind.TENSOR for param in members.assigned):
                raise refusal or error from error.__cause__
            refusal, notes = error, Notes(steady_numbers=True)
        except Exception as error:
            raise unexportable(f"torch.export fails ({summary(error)})", forward.where) from error
    layout = forward.finish(program, given, layout_of(inner, [trace], depth))
    program.graph_module.meta["custom"] = {LAYOUT: layout.as_text()}
    private.tidy(program)
    assumptions = assumed_inputs(program) + notes.of(None)
    inputs = list(private.input_examples(program))
    pairs = zip(inputs, leaves(given), strict=True)
    own = [name for name, leaf in pairs if not any(leaf is cotangent for cotangent in cotangents) and _needs_grad(leaf)]
    first = len(leaves(example.args[: len(example.args) - len(state_names(model))]))
    last = [f"new_{name}" for name in inputs[first : len(leaves(example.args))]]
    last += [f"grad_{name}" for name in own if target.vjp]
    count = len(program.graph_signature.user_outputs) - len(last)
    outputs = [f"output{index}" for index in range(count)] if count != 1 else ["output"]
    return Exported(program, notes, assumptions, inputs, outputs + last, layout)


def _needs_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad
