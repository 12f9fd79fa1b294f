"""From a model to a script module that has matched eager: tries each way in turn, the most general first."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ._backends.choice import Lowered, lower
from ._backends.native.build import BuildFailed
from ._capture.function import Captured
from ._capture.model import CapturedModel, capture_model
from ._capture.model_recording import Example
from ._findings import codes
from ._findings.errors import GradwrightError, Mismatch, Unsupported, summary
from ._findings.finding import Finding, Location, method_at
from ._formats.torchscript import convert
from ._ir.effects import draws, is_random, written
from ._ir.graph import Call, walk
from ._passes.aliases import Aliases
from ._progress import report
from ._shipment import ShippedFunction, Verification
from ._state import preserved
from ._verify.oracle import Oracle, check_runs


@dataclass
class Conversion:
    converted: convert.Converted
    functions: tuple[ShippedFunction, ...]
    oracle: Oracle
    verified: Verification


def _draws_once(captured: CapturedModel) -> bool:
    """Whether, in each trace, at most one node draws random numbers, and that one outside any loop or branch."""
    for trace in captured.traces:
        drawing = [
            node
            for node in walk(trace.block)
            if is_random(node) or (isinstance(node, Call) and any(draws(p.backward) for p in node.programs))
        ]
        if len(drawing) > 1 or (drawing and drawing[0] not in trace.block.nodes):
            return False
    return True


def _overwrites(captured: CapturedModel) -> dict[Captured, Location]:
    """For each Function whose arguments or results the model may overwrite after calling it: where."""
    found = {}
    for trace in captured.traces:
        aliases, calls = Aliases(trace.block), []
        for node in walk(trace.block):
            if isinstance(node, Call):
                calls.append(node)
            for target in written(node):
                touched = [call for call in calls if aliases.overlap(target, call.results)]
                found.update({trace.uses[call].captured: node.location for call in touched})
    return found


def _lower_all(captured: CapturedModel, backend: str, order: int) -> dict[Captured, Lowered]:
    lowered, findings, alone = {}, [], _draws_once(captured)
    overwrites = _overwrites(captured)
    for function in dict.fromkeys(use.captured for use in captured.uses):
        try:
            lowered[function] = lower(
                function.programs, backend, order, draws_alone=alone, overwritten_at=overwrites.get(function)
            )
        except Unsupported as refusal:
            findings += refusal.findings
    if findings or captured.fatal:
        raise Unsupported(*captured.findings, *findings)
    return lowered


def _lowerings(captured: CapturedModel, backend: str, order: int) -> Iterator[dict[Captured, Lowered]]:
    order += any(trace.differentiates for trace in captured.traces)
    first = _lower_all(captured, backend, order)
    yield first
    # Native operators follow eager step by step, so they may match where the transposition did not.
    if backend == "auto" and any(lowered.backend == "portable" for lowered in first.values()):
        yield _lower_all(captured, "native", order)


def _functions(lowered: dict[Captured, Lowered], converted: convert.Converted) -> tuple[ShippedFunction, ...]:
    found: dict[tuple[Any, str], list[str]] = {}
    for captured, low in lowered.items():
        key = captured.function, low.backend
        found.setdefault(key, list(converted.argument_assumptions.get(captured.function, ()))).extend(low.assumptions)
    return tuple(
        ShippedFunction(f.__name__, backend, tuple(dict.fromkeys(texts))) for (f, backend), texts in found.items()
    )


def convert_model(model: Any, examples: list[Example], backend: str, order: int) -> Conversion:
    report("Recording the model and its Functions")
    captured = capture_model(model, examples)
    outside = [member for trace in captured.traces for member in trace.members if isinstance(member, torch.Tensor)]
    for trace in captured.traces:
        if trace.raised and not captured.fatal:
            check_runs(model, trace.example, outside)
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
            oracle = oracle or Oracle(model, captured.examples, order, outside)
            try:
                verified = oracle.verify_here(functools.partial(convert.load, convert.save(converted.module)))
            except Mismatch as mismatch:
                failure, mismatched = mismatch, True
            else:
                return Conversion(converted, _functions(lowered, converted), oracle, verified)
        if not mismatched:
            break
    raise Unsupported(*captured.findings) if captured.findings or failure is None else failure


def _inexpressible(model: Any, error: Exception) -> Finding:
    where = method_at(model)
    return codes.SIGNATURE(f"TorchScript can't express this model ({summary(error)})", where)
