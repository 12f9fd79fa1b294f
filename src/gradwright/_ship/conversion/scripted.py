"""From a model to a script module."""

import functools
from collections.abc import Callable
from typing import Any

from ..._backends.choice import Lowered
from ..._backends.native.libraries.build import BuildFailed
from ..._capture.function import Captured
from ..._capture.model import CapturedModel
from ..._capture.purpose import Purpose
from ..._capture.traces import Example
from ..._findings import codes
from ..._findings.errors import Unsupported, summary
from ..._findings.finding import Finding, method_at
from ..._formats.torchscript import convert
from ..._formats.torchscript.source import Inexpressible
from ..._objects.state import preserved
from ..verify.oracle import Oracle
from .attempts import Attempts, Candidate
from .common import capture, lower_all, shipped_functions
from .libraries import needed_libraries
from .names import check_quotable, keyword_name, non_ascii_name

MANY_CALLS = 20
# The operator by which a portable Function's second derivative raises.
_STOPPER = "hardsigmoid_backward"
_Route = Callable[[Any, CapturedModel, dict[Captured, Lowered]], convert.Converted]


def _inexpressible(model: Any, reason: str, *, by_torch: bool = True) -> Finding:
    """`by_torch` says that PyTorch raised, perhaps over a name, and not we."""
    about_a_name = (non_ascii_name(model) or keyword_name(model)) if by_torch else None
    return about_a_name or codes.SIGNATURE(f"TorchScript can't express this model ({reason})", method_at(model))


def to_script(
    model: Any, examples: list[Example], backend: str, order: int, purpose: Purpose, attempts: Attempts
) -> None:
    """Tries the model's own source and then its recording, with portable Functions first."""
    check_quotable(model)
    captured, outside = capture(model, examples, backend, purpose)
    # A model that differentiates in its own forward needs one more derivative of its Functions.
    needed = max(order + any(trace.differentiates for trace in captured.traces), 1)

    @functools.cache
    def oracle() -> Oracle:
        return Oracle(model, captured.examples, order, outside, large=len(captured.uses) > MANY_CALLS)

    def candidate(route: _Route, lowered: dict[Captured, Lowered]) -> Candidate:
        try:
            # TorchScript evaluates a module's properties, and those may have effects.
            with preserved(model):
                converted = route(model, captured, lowered)
        except BuildFailed:
            raise
        except Exception as error:
            by_torch = not isinstance(error, Inexpressible)
            raise Unsupported(_inexpressible(model, summary(error), by_torch=by_torch)) from error
        functions = shipped_functions(
            (
                each.function,
                low.backend,
                [*converted.argument_assumptions.get(each.function, ()), *low.assumptions(_STOPPER)],
            )
            for each, low in lowered.items()
        )
        explain = functools.partial(_inexpressible, model)
        libraries, notes = needed_libraries(captured)
        assumptions = [*converted.assumptions, *notes]
        return Candidate(
            converted.module, converted.method, functions, assumptions, oracle(), explain, libraries=libraries
        )

    def succeeds(lowered: dict[Captured, Lowered], is_retry: bool = False) -> bool:
        # A recording with findings has gaps, but TorchScript may still compile the source.
        routes: list[_Route] = [] if any(trace.departs for trace in captured.traces) else [convert.scripted]
        fuses = backend == "native" and purpose.gradients and needed == 1
        routes += [] if captured.findings else [convert.fused, convert.traced] if fuses else [convert.traced]
        for route in routes:
            way = f"{route.__name__}, native" if is_retry else route.__name__
            if attempts.succeeds(way, functools.partial(candidate, route, lowered), needs_compiler=is_retry):
                return True
        return False

    lowered = lower_all(captured, backend, needed)
    if succeeds(lowered):
        return
    # Native operators follow eager step by step, so they may match where the transposition did not.
    has_portable = any(low.backend == "portable" for low in lowered.values())
    may_retry = backend == "auto" and has_portable and attempts.has_mismatch
    if may_retry and succeeds(lower_all(captured, "native", needed), is_retry=True):
        return
    if captured.findings:
        raise Unsupported(*captured.findings)
