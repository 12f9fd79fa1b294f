"""From a model to a script module."""

import functools
from collections.abc import Iterator
from typing import Any

from ..._backends.choice import Lowered
from ..._backends.native.libraries.build import BuildFailed
from ..._capture.function import Captured
from ..._capture.model import CapturedModel
from ..._capture.model_recording import Example
from ..._findings import codes
from ..._findings.errors import GradwrightError, Mismatch, Unsupported, summary
from ..._findings.finding import Finding, method_at
from ..._formats.torchscript import convert
from ..._formats.torchscript.source import Inexpressible
from ..._objects.state import preserved
from ..._report.progress import report
from ..shipment import ShippedFunction
from ..verify.oracle import Oracle
from .common import Conversion, capture, lower_all, shipped_functions
from .names import check_quotable, foreign_name, keyword_name

MANY_CALLS = 20


def _lowerings(captured: CapturedModel, backend: str, order: int) -> Iterator[dict[Captured, Lowered]]:
    order += any(trace.differentiates for trace in captured.traces)
    first = lower_all(captured, backend, order)
    yield first
    # Native operators follow eager step by step, so they may match where the transposition did not.
    if backend == "auto" and any(lowered.backend == "portable" for lowered in first.values()):
        yield lower_all(captured, "native", order)


def _functions(lowered: dict[Captured, Lowered], converted: convert.Converted) -> tuple[ShippedFunction, ...]:
    return shipped_functions(
        (captured.function, low.backend, [*converted.argument_assumptions.get(captured.function, ()), *low.assumptions])
        for captured, low in lowered.items()
    )


def to_script(model: Any, examples: list[Example], backend: str, order: int) -> Conversion:
    check_quotable(model)
    captured, outside = capture(model, examples, backend)
    oracle: Oracle | None = None
    failure: GradwrightError | None = None
    for lowered in _lowerings(captured, backend, order):
        mismatched = False
        for route in (convert.scripted, convert.traced)[: 1 if captured.findings else 2]:
            report(f"Converting ({route.__name__})")
            try:
                # TorchScript evaluates a module's properties, and those may have effects.
                with preserved(model):
                    converted = route(model, captured, lowered)
            except BuildFailed:
                if failure is None:
                    raise
                raise failure from None
            except Exception as error:
                if route is convert.traced and not mismatched:
                    failure = Unsupported(_inexpressible(model, error))
                continue
            report("Comparing with eager")
            oracle = oracle or Oracle(model, captured.examples, order, outside, large=len(captured.uses) > MANY_CALLS)
            try:
                verified = oracle.verify_here(functools.partial(convert.load, convert.save(converted.module)))
            except Mismatch as mismatch:
                failure, mismatched = mismatch, True
            else:
                functions = _functions(lowered, converted)
                return Conversion(
                    converted.module, converted.method, functions, converted.assumptions, oracle, verified
                )
        if not mismatched:
            break
    raise Unsupported(*captured.findings) if captured.findings or failure is None else failure


def _inexpressible(model: Any, error: Exception) -> Finding:
    if not isinstance(error, Inexpressible) and (finding := foreign_name(model) or keyword_name(model)):
        return finding
    where = method_at(model)
    return codes.SIGNATURE(f"TorchScript can't express this model ({summary(error)})", where)
