"""What the conversions to all formats share."""

from collections.abc import Iterable
from typing import Any

import torch

from ..._backends.choice import Lowered, lower
from ..._capture.function import Captured
from ..._capture.model import CapturedModel, capture_model
from ..._capture.model_recording import Example
from ..._findings.errors import Unsupported
from ..._report.progress import report
from ..shipment import ShippedFunction
from ..verify.oracle import check_runs
from .overwrites import overwrites_in


def capture(model: Any, examples: list[Example], backend: str = "auto") -> tuple[CapturedModel, list[torch.Tensor]]:
    """The recording, and the tensors that the model reads from elsewhere. Raises if the model fails in eager."""
    report("Recording the model and its Functions")
    if backend == "python":
        # Importing this registers operators.
        from ..._backends.python.program import as_operator

        captured = capture_model(model, examples, as_operator)
    else:
        captured = capture_model(model, examples)
    outside = [member for trace in captured.traces for member in trace.members if isinstance(member, torch.Tensor)]
    for trace in captured.traces:
        if trace.raised and not captured.fatal:
            check_runs(model, trace.example, outside)
    return captured, outside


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
