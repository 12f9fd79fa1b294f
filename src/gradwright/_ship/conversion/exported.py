"""From a model to an exported program."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._backends.choice import Lowered, lower
from ..._backends.native.libraries.build import BuildFailed
from ..._capture.function import Captured
from ..._capture.model import exported_methods
from ..._capture.model_recording import Example, Trace
from ..._findings.errors import GradwrightError, Mismatch, Unsupported, summary
from ..._findings.finding import method_at
from ..._formats.exported import files
from ..._formats.exported.explicit_state import state_names, unwrapped
from ..._formats.exported.functions import style_for
from ..._formats.exported.interface import sized_examples
from ..._formats.exported.program import Exported, Target, export_trace, quietly
from ..._formats.exported.replay.attempts import Untraceable, untraceable
from ..._formats.exported.replay.calls import Site
from ..._formats.trial_runner import exported_loader
from ..._ir.graph import guards
from ..._report.progress import report
from ..shipment import Verification
from ..verify.interface import Interface
from ..verify.oracle import Oracle
from .common import Conversion, capture, lower_all, shipped_functions
from .names import check_quotable, keyword_name


class Source:
    """A model's recording, and eager's answers. A graph holds one trace: the first example's, in this mode."""

    def __init__(self, model: Any, examples: list[Example], order: int, target: Target, backend: str = "auto") -> None:
        self.model, self.order, self.target = model, order, target
        self.captured, self.outside = capture(model, examples, backend)
        if self.captured.findings:
            raise Unsupported(*self.captured.findings)
        # An example may be meant for another method.
        traces = [trace for trace in self.captured.traces if trace.example.method == "forward"]
        self.examples = [example for example in examples if any(trace.example is example for trace in traces)]
        if not self.examples:
            raise untraceable("no example fits forward, the only method that it has", method_at(model))
        self.captured.traces = [next(trace for trace in traces if trace.example is self.examples[0])]
        self.trace: Trace = self.captured.traces[0]
        self._oracle: Oracle | None = None

    @property
    def oracle(self) -> Oracle:
        if self._oracle is None:
            interface = Interface(unwrapped(self.model)[0], self.target.vjp, self.target.foreign)
            order = self.order if self.target.differentiable else int(self.target.vjp)
            self._oracle = Oracle(self.model, self.examples, order, self.outside, interface)
        return self._oracle

    @property
    def was_compared(self) -> bool:
        return self._oracle is not None

    def sized_examples(self) -> Iterator[Example]:
        example = self.examples[0]
        yield from sized_examples(self.model, example) if self.target.dynamic_shapes is None else [example]
        # At a size of 1 eager may take another way, such as a view where it made a copy.
        if self._oracle is not None and self._oracle.differed_at_one and self.target.dynamic_shapes is None:
            self.target = replace(self.target, without_ones=True)
            yield example

    def conversion(
        self, result: Any, exported: Exported, verified: Verification, lowered: Mapping[Captured, Lowered]
    ) -> Conversion:
        """A Function that is not in `lowered` is in stock operators, with no gradient of its own."""
        inner, trace, entries = unwrapped(self.model)[0], self.trace, []
        for call, use in trace.uses.items():
            low = lowered.get(use.captured)
            own = low.assumptions if low else [text for program in call.programs for text in program.assumptions]
            own = [text.replace("hardsigmoid_backward", "_segment_reduce_backward") for text in own]
            entries.append(
                (
                    use.captured.function,
                    low.backend if low else "python" if call.programs[0].opaque else "portable",
                    own + exported.notes.of(call),
                )
            )
        assumptions = [*exported.assumptions, *(guard.message for guard in guards(trace.block)), *trace.notes]
        if modes := set(trace.training.values()):
            mode = "its mix of modes" if len(modes) > 1 else "training mode" if True in modes else "evaluation mode"
            assumptions.append(f"the model stays in {mode}")
        if isinstance(inner, torch.nn.Module):
            assumptions.append("attributes that aren't tensors, and that the model doesn't assign, keep their values")
        assumptions += [f"only forward is called, and not {name}" for name in exported_methods(inner)]
        signature = ""
        if self.target.vjp or self.target.foreign or state_names(self.model):
            signature = f"({', '.join(exported.inputs)}) -> ({', '.join(exported.outputs)})"
        functions = shipped_functions(entries)
        return Conversion(
            result, "exported", functions, list(dict.fromkeys(assumptions)), self.oracle, verified, signature
        )


def first_that_works(attempts: Iterator[Callable[[], Conversion]]) -> Conversion:
    """If all fail, this raises the last error that isn't about a missing compiler."""
    failure: GradwrightError | None = None
    for attempt in attempts:
        try:
            return attempt()
        except BuildFailed:
            if failure is None:
                raise
        except (Unsupported, Mismatch) as error:
            failure = error
    assert failure is not None
    raise failure


def _attempt(source: Source, example: Example, backend: str) -> Conversion:
    trace, target = source.trace, source.target
    lowered = lower_all(source.captured, backend, source.order) if target.differentiable else {}
    while True:
        report("Exporting")
        style = style_for({call: lowered[use.captured] for call, use in trace.uses.items()}) if lowered else Site.inline
        try:
            exported = export_trace(source.model, trace, example, style, target)
            break
        except Untraceable as refusal:
            function = trace.uses[refusal.call].captured if refusal.call else None
            if backend != "auto" or function not in lowered or lowered[function].backend == "native":
                raise
            assert function is not None
            lowered[function] = lower(function.programs, "native", source.order)
    report("Comparing with eager")
    with quietly():
        try:
            load = exported_loader(io.BytesIO(files.save(exported.program)))
        except Exception as error:
            if isinstance(error, SyntaxError) and (finding := keyword_name(source.model)):
                raise Unsupported(finding) from error
            raise untraceable(f"torch.export can't store it ({summary(error)})", source.oracle.where) from error
        source.oracle.refusals = exported.notes.refusals
        verified = source.oracle.verify_here(load)
    return source.conversion(exported.program, exported, verified, lowered)


def to_program(model: Any, examples: list[Example], backend: str, order: int, target: Target) -> Conversion:
    check_quotable(model)
    source = Source(model, examples, order, target, backend)

    def attempts() -> Iterator[Callable[[], Conversion]]:
        for example in source.sized_examples():
            yield lambda: _attempt(source, example, backend)  # noqa: B023
        # Native operators follow eager step by step, so they may match where the transposition did not.
        if backend == "auto" and target.differentiable and source.trace.uses and source.was_compared:
            yield lambda: _attempt(source, source.examples[0], "native")

    return first_that_works(attempts())
