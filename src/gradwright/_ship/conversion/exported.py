"""From a model to an exported program."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._backends.choice import Lowered, lower
from ..._capture.function import Captured
from ..._capture.model import exported_methods
from ..._capture.purpose import Purpose
from ..._capture.traces import Example, Trace
from ..._findings.errors import Unsupported
from ..._findings.finding import Finding, method_at
from ..._formats.exported.explicit_state import state_names, unwrapped
from ..._formats.exported.forward import Target, TorchForward
from ..._formats.exported.functions import style_for
from ..._formats.exported.interface import sized_examples
from ..._formats.exported.portable import STOPPER
from ..._formats.exported.program import Exported, export_trace
from ..._formats.exported.replay.attempts import Unexportable, unexportable
from ..._formats.exported.replay.calls import CallSite
from ..._ir.graph import Block, Kind, Loop, Prim, Value, guards, values_in, walk
from ..._ir.passes.chunks import without_chunking
from ..verify.interface import Interface
from ..verify.oracle import Oracle
from .attempts import Attempts, Candidate
from .common import capture, lower_all, shipped_functions
from .libraries import needed_libraries
from .loops import with_native_loops
from .names import check_quotable, keyword_name

_LOOPS = "exported, with native loops"


def _beyond_ranks(block: Block) -> list[str]:
    """What the guards of `block` assume. Those on ranks go without saying, since a graph has the example's."""
    ranks: set[Value] = set()
    for node in (node for node in walk(block) if isinstance(node, Prim)):
        operands = list(values_in(node.args))
        is_rank = node.name == "dim" or (node.name == "length" and operands[0].kind is Kind.INTS)
        ranks.update(node.results if is_rank or (operands and ranks.issuperset(operands)) else ())
    return [guard.message for guard in guards(block) if guard.args[0] not in ranks]


class Source:
    """A model's recording, and eager's answers. A graph holds one recording: the first example's, in this mode.

    `is_flat` says that the file is for another engine, which takes and returns flat tensors.
    """

    def __init__(
        self,
        model: Any,
        examples: list[Example],
        order: int,
        target: Target,
        purpose: Purpose,
        backend: str = "auto",
        *,
        is_flat: bool = False,
    ) -> None:
        self.model, self.order, self.target, self.is_flat = model, order, target, is_flat
        self.captured, self.outside = capture(model, examples, backend, purpose)
        if self.captured.findings:
            raise Unsupported(*self.captured.findings)
        # An example may be meant for another method.
        traces = [trace for trace in self.captured.traces if trace.example.method == "forward"]
        self.examples = [example for example in examples if any(trace.example is example for trace in traces)]
        if not self.examples:
            raise unexportable("no example fits forward, the only method that it has", method_at(model))
        first = next(trace for trace in traces if trace.example is self.examples[0])
        self.trace: Trace = replace(first, block=without_chunking(first.block))
        self.captured.traces = [self.trace]
        self._oracle: Oracle | None = None

    @property
    def oracle(self) -> Oracle:
        if self._oracle is None:
            interface = Interface(unwrapped(self.model)[0], self.target.vjp, self.is_flat)
            order = int(self.target.vjp) if self.target.vjp or self.is_flat else self.order
            self._oracle = Oracle(self.model, self.examples, order, self.outside, interface)
        return self._oracle

    @property
    def was_compared(self) -> bool:
        return self._oracle is not None

    def with_native_loops(self) -> "Source | None":
        """The same with an operator for each loop that can have one. None if none can."""
        trace = None if self.target.vjp or self.order > 1 else with_native_loops(self.trace)
        if trace is None:
            return None
        other = copy.copy(self)
        other.trace, other.captured = trace, replace(self.captured, traces=[trace])
        return other

    def sized_examples(self) -> Iterator[Example]:
        example = self.examples[0]
        yield from sized_examples(self.model, example) if self.target.dynamic_shapes is None else [example]
        # At a size of 1 eager may take another way, such as a view where it made a copy.
        if self._oracle is not None and self._oracle.differed_at_one and self.target.dynamic_shapes is None:
            self.target = replace(self.target, without_ones=True)
            yield example

    def candidate(
        self, result: Any, exported: Exported, lowered: Mapping[Captured, Lowered], explain: Callable[[str], Finding]
    ) -> Candidate:
        """A Function that is not in `lowered` is in stock operators, with no gradient of its own."""
        inner, trace, entries = unwrapped(self.model)[0], self.trace, []
        for call, use in trace.uses.items():
            if low := lowered.get(use.captured):
                backend, own = low.backend, low.assumptions(STOPPER)
            else:
                is_opaque = call.programs[0].opaque is not None
                backend = "portable" if not is_opaque else "symbolic" if self.is_flat else "python"
                own = [text for program in call.programs if backend != "symbolic" for text in program.assumptions]
            entries.append((use.captured.function, backend, own + exported.notes.of(call)))
        assumptions = [*exported.assumptions, *_beyond_ranks(trace.block), *trace.notes]
        if modes := set(trace.training.values()):
            mode = "its mix of modes" if len(modes) > 1 else "training mode" if True in modes else "evaluation mode"
            assumptions.append(f"the model stays in {mode}")
        if isinstance(inner, torch.nn.Module):
            assumptions.append("attributes that aren't tensors, and that the model doesn't assign, keep their values")
        assumptions += [f"only forward is called, and not {name}" for name in exported_methods(inner)]
        libraries, notes = needed_libraries(self.captured)
        assumptions, signature = list(dict.fromkeys([*assumptions, *notes])), ""
        if self.target.vjp or self.is_flat or state_names(self.model):
            signature = f"({', '.join(exported.inputs)}) -> ({', '.join(exported.outputs)})"
        self.oracle.refusals = exported.notes.refusals
        functions, layout = shipped_functions(entries), exported.layout if self.is_flat else None
        return Candidate(result, "exported", functions, assumptions, self.oracle, explain, signature, layout, libraries)


def _candidate(source: Source, example: Example, backend: str) -> Candidate:
    trace = source.trace
    lowered = {} if source.target.vjp else lower_all(source.captured, backend, max(source.order, 1))
    while True:
        style = (
            style_for({call: lowered[use.captured] for call, use in trace.uses.items()}) if lowered else CallSite.inline
        )
        try:
            exported = export_trace(source.model, trace, example, style, source.target, TorchForward)
            break
        except Unexportable as refusal:
            function = trace.uses[refusal.call].captured if refusal.call else None
            if backend != "auto" or function not in lowered or lowered[function].backend == "native":
                raise
            assert function is not None
            lowered[function] = lower(function.programs, "native", max(source.order, 1), is_named=False)

    def explain(reason: str) -> Finding:
        unstorable = unexportable(f"torch.export can't store it: {reason}", source.oracle.where)
        return keyword_name(source.model) or unstorable.findings[0]

    return source.candidate(exported.program, exported, lowered, explain)


def to_program(
    model: Any, examples: list[Example], backend: str, order: int, target: Target, purpose: Purpose, attempts: Attempts
) -> None:
    """Tries the most general sizes first, and portable Functions before native ones."""
    check_quotable(model)
    source = Source(model, examples, order, target, purpose, backend)

    def succeeds(way: str, own: Source | None, *, needs_compiler: bool = False) -> bool:
        tries = (functools.partial(_candidate, own, each, backend) for each in own.sized_examples()) if own else ()
        return any(attempts.succeeds(way, convert, needs_compiler=needs_compiler) for convert in tries)

    if backend == "native" and succeeds(_LOOPS, source.with_native_loops()):
        return
    if succeeds("exported", source):
        return
    loops = {node.location for node in walk(source.trace.block) if isinstance(node, Loop)}
    asks_for_sizes = target.dynamic_shapes is not None or len(examples) > 1
    needs_loop = asks_for_sizes or attempts.failures[-1][1].findings[0].cause in loops
    if backend == "auto" and needs_loop and succeeds(_LOOPS, source.with_native_loops(), needs_compiler=True):
        return
    # Native operators follow eager step by step, so they may match where the transposition did not.
    if backend == "auto" and not target.vjp and source.trace.uses and source.was_compared:
        attempts.succeeds(
            "exported, native", lambda: _candidate(source, source.examples[0], "native"), needs_compiler=True
        )
