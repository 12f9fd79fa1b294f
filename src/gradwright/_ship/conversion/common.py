"""What the conversions to all formats share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ..._backends.choice import Lowered, lower
from ..._capture.function import Captured, FunctionRefused, capture_function
from ..._capture.function_recording import Request
from ..._capture.model import CapturedModel, capture_model
from ..._capture.purpose import Purpose
from ..._capture.traces import Example, Trace
from ..._findings import codes
from ..._findings.errors import GradwrightError, Mismatch, Unsupported
from ..._ir.graph import Prim, walk
from ..._report.progress import report
from ..shipment import ShippedFunction
from ..verify.oracle import check_runs
from .overwrites import overwrites_in

WRONG_STAND_IN = "Check that each stand-in in `replace` computes what its original does, with the same gradient."


def _recorded_or_called(request: Request) -> Captured:
    """For ONNX, where the `symbolic` of a Function that can't be recorded stands in for it."""
    try:
        return capture_function(request)
    except FunctionRefused:
        if not hasattr(request.function, "symbolic"):
            raise
    from ..._backends.python.program import as_operator

    return as_operator(request)


def capture(
    model: Any, examples: list[Example], backend: str, purpose: Purpose
) -> tuple[CapturedModel, list[torch.Tensor]]:
    """The recording, and the tensors that the model reads from elsewhere. Raises if the model fails in eager."""
    report("Recording the model and its Functions")
    programs_of = capture_function if purpose.in_torch or purpose.gradients else _recorded_or_called
    if backend == "python":
        # Importing this registers operators.
        from ..._backends.python.program import as_operator

        programs_of = as_operator
    captured = capture_model(model, examples, programs_of, purpose)
    lacks_first = not purpose.gradients and any(trace.raised or _differentiates(trace) for trace in captured.traces)
    is_nested = any(program.nested_call for use in captured.uses for program in use.captured.programs)
    if lacks_first or (is_nested and not purpose.twice and any(trace.differentiates for trace in captured.traces)):
        # Its own forward needs one more derivative.
        captured = capture_model(model, examples, programs_of, replace(purpose, gradients=True, twice=True))
    mismatches = [finding for finding in captured.findings if finding.code == codes.MISMATCH.number]
    if mismatches and captured.replaced:
        raise Mismatch(*(replace(finding, help=WRONG_STAND_IN) for finding in mismatches))
    unused = [key for key in purpose.stand_ins if key not in captured.replaced]
    if unused and not captured.findings:
        message = f"`replace` has {getattr(unused[0], '__qualname__', unused[0])}, which the examples never call"
        raise GradwrightError(codes.USAGE(message, help="Leave it out, or give an example that reaches it."))
    outside = [member for trace in captured.traces for member in trace.members if isinstance(member, torch.Tensor)]
    for trace in captured.traces:
        if trace.raised and not captured.fatal:
            check_runs(model, trace.example, outside)
    return captured, outside


def _differentiates(trace: Trace) -> bool:
    return any(isinstance(node, Prim) and node.name in ("gradients", "backward") for node in walk(trace.block))


def lower_all(captured: CapturedModel, backend: str, order: int) -> dict[Captured, Lowered]:
    lowered, findings, overwrites = {}, [], overwrites_in(captured)
    for function in dict.fromkeys(use.captured for use in captured.uses):
        try:
            lowered[function] = lower(function.programs, backend, order, overwrites.get(function))
        except Unsupported as refusal:
            findings += refusal.findings
    if findings or captured.fatal:
        raise Unsupported(*captured.findings, *findings)
    return lowered


def shipped_functions(entries: Iterable[tuple[Any, str, Iterable[str]]]) -> tuple[ShippedFunction, ...]:
    """From each Function's back end and assumptions, as often as it was recorded."""
    found: dict[tuple[Any, str], list[str]] = {}
    for function, backend, assumptions in entries:
        found.setdefault((function, backend), []).extend(assumptions)
    return tuple(
        ShippedFunction(f.__name__, backend, tuple(dict.fromkeys(texts))) for (f, backend), texts in found.items()
    )
