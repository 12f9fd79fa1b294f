"""Captures a model: a trace for each example, in each mode, and for each shape that its state goes through."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._findings import codes
from .._findings.errors import summary
from .._findings.finding import NOWHERE, Finding, method_at
from .._ir.builder import rewritten
from .._ir.graph import Guard, used_in, walk
from .._ir.passes.dead_code import prune
from .._ir.text import block_text
from .._objects.members import Path, attribute_of, modules_of, registered_hooks, set_mode
from .._objects.state import Snapshot, random_state_preserved
from .._support import raise_if_from_change
from .._torch_private.graphs import is_exported
from .advice import with_way_out
from .attempts import settled
from .bookkeeping import Leftovers, Write, lasting_write
from .errors import facts_of
from .function import Captured, capture_function
from .function_recording import Request
from .model_recording import ModelRecording
from .policy import Outdated, Policy
from .purpose import Purpose
from .recorder import Refused
from .traces import Example, Knowledge, State, Trace, Use

MAX_STATE_SHAPES = 8


@dataclass
class CapturedModel:
    traces: list[Trace] = field(default_factory=list)
    states: dict[Path, State] = field(default_factory=dict)
    # The examples that ran, each with the method that takes it.
    examples: list[Example] = field(default_factory=list)
    # Methods marked for export that no example fits.
    unreached: list[str] = field(default_factory=list)
    # Whether a mode of the model could not be recorded.
    lacks_a_mode: bool = False
    # The keys of the stand-ins that have been met.
    replaced: set[Any] = field(default_factory=set)
    # What stands in the way of any conversion, and what only in the way of using the traces.
    fatal: list[Finding] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def uses(self) -> list[Use]:
        return [use for trace in self.traces for use in trace.uses.values()]


def exported_methods(model: Any) -> list[str]:
    if not isinstance(model, torch.nn.Module):
        return []
    members = {name: inspect.getattr_static(model, name) for name in dir(type(model))}
    return [name for name, member in members.items() if name != "forward" and is_exported(member)]


class _Explorer:
    def __init__(self, model: Any, knowledge: Knowledge, policy: Policy) -> None:
        self.model, self.knowledge, self.policy = model, knowledge, policy
        # Each trace, with its seeds and the mode that was set for it.
        self._calls: list[tuple[Trace, dict[Path, torch.Tensor], bool | None]] = []
        self.lacks_a_mode = False

    def trace(self, example: Example, seeds: dict[Path, torch.Tensor]) -> Trace:
        """A failed trace has findings."""
        trace, error = self._attempt(example, seeds, self.policy)
        if error is not None and not trace.findings:
            second, again = self._attempt(example, seeds, Policy(concrete=True))
            if again is None:
                return second
            raise_if_from_change(error)
            where = facts_of(error).raised_at or method_at(self.model, example.method)
            finding = codes.CONSTRUCT(f"this can't be recorded ({summary(error)})", where)
            trace.findings.append(with_way_out(finding, facts_of(error).stack))
            trace.raised = True
        return trace

    def _attempt(
        self, example: Example, seeds: dict[Path, torch.Tensor], policy: Policy
    ) -> tuple[Trace, Exception | None]:
        traces = []

        def record() -> None:
            traces.append(Trace(example))
            ModelRecording(self.model, traces[-1], self.knowledge, policy, seeds).record()

        try:
            with random_state_preserved():
                settled(policy, record)
        except Refused:
            pass
        except Exception as error:
            return traces[-1], error
        return traces[-1], None

    def in_each_mode(self, example: Example, seeds: dict[Path, torch.Tensor]) -> list[Trace]:
        traces = [self.trace(example, seeds)]
        self._calls.append((traces[0], seeds, None))
        if traces[0].raised or not self.knowledge.purpose.modes:
            return traces
        modules = dict(modules_of(self.model))
        for training in (True, False):
            with self._in_mode(training):
                if any(all(modules[p].training == flag for p, flag in t.training.items()) for t in traces):
                    continue
                trace = self.trace(example, seeds)
            if trace.findings and not traces[0].findings:
                # The file raises in this mode.
                self.lacks_a_mode = True
                cause, mode = trace.findings[0], "training" if training else "evaluation"
                traces[0].notes.append(f"{mode} mode is left out: {cause.message} ({(cause.cause or NOWHERE).brief})")
            elif not trace.raised:
                traces.append(trace)
                self._calls.append((trace, seeds, training))
        return traces

    @contextlib.contextmanager
    def _in_mode(self, training: bool | None) -> Iterator[None]:
        before = Snapshot().add(self.model)
        try:
            if training is not None:
                set_mode(self.model, training)
            yield
        finally:
            before.restore()

    def _repeat(self, trace: Trace, seeds: dict[Path, torch.Tensor], training: bool | None) -> Leftovers | None:
        """What the call of `trace` leaves when it is recorded again. None if it then does something else."""
        try:
            with self._in_mode(training):
                again = self.trace(trace.example, seeds)
        except Outdated:
            return None
        # The first call may have looked at more, to fill in what later calls then take for granted.
        tested = {node.message for node in walk(again.block) if isinstance(node, Guard)}
        more = [node for node in walk(trace.block) if isinstance(node, Guard) and node.message not in tested]
        block = rewritten(trace.block, lambda node: [] if node in more else [node])
        is_same = not again.findings and _meaning(again) == _meaning(replace(trace, block=prune(block)))
        return again.left if is_same else None

    def lasting_write(self) -> Write | None:
        """A write to Python state that a later call can tell, if there is one."""
        calls = [call for call in self._calls if not call[0].findings]
        return lasting_write([t.left for t, _, _ in calls], [functools.partial(self._repeat, *call) for call in calls])

    def explore(self, examples: list[Example]) -> CapturedModel:
        captured, states = CapturedModel(), self.knowledge.states
        modules = dict(modules_of(self.model))
        held = {path: attribute_of(modules[path[:-1]], path[-1]) for path, state in states.items() if state.optional}
        pending = [{path: value for path, value in held.items() if isinstance(value, torch.Tensor)}]
        seen = {frozenset(pending[0])}
        candidates = list(examples)
        for name in exported_methods(self.model):
            takes_none = not inspect.signature(getattr(self.model, name)).parameters
            candidates += [Example((), {}, name)] if takes_none else [replace(e, method=name) for e in examples]
        failed: dict[int, Trace] = {}
        while pending:
            seeds = pending.pop()
            for candidate in candidates:
                traces = self.in_each_mode(candidate, seeds)
                if traces[0].raised:
                    failed.setdefault(id(candidate.args), traces[0])
                    continue
                captured.traces += traces
                if not any(candidate is example for example in captured.examples):
                    captured.examples.append(candidate)
                for trace in traces:
                    if frozenset(trace.next_seeds) not in seen and len(seen) < MAX_STATE_SHAPES:
                        seen.add(frozenset(trace.next_seeds))
                        pending.append(trace.next_seeds)
        if len(seen) < MAX_STATE_SHAPES:
            captured.traces = _without_idle_state(captured.traces)
        for example in examples:
            if not any(example.args is used.args for used in captured.examples):
                captured.traces.append(failed[id(example.args)])
                captured.examples.append(example)
        reached = {example.method for example in captured.examples}
        captured.lacks_a_mode = self.lacks_a_mode
        captured.unreached = [name for name in exported_methods(self.model) if name not in reached]
        return captured


def _meaning(trace: Trace) -> Any:
    """Equal for two traces that compute the same."""
    count, used = len(trace.input_examples), set(used_in(trace.block))
    members = [(m, p) for m, p in zip(trace.members, trace.block.params[count:], strict=True) if p in used]
    block = replace(trace.block, params=[*trace.block.params[:count], *(param for _, param in members)])
    sources = [member if type(member) is tuple else id(member) for member, _ in members]
    return block_text(block), sources, repr((trace.outputs, trace.writes))


def _without_idle_state(traces: list[Trace]) -> list[Trace]:
    """One trace serves a call that does the same whether or not its optional attributes are set, as after a reset."""
    groups: dict[Any, list[Trace]] = {}
    for trace in traces:
        groups.setdefault((id(trace.example), repr(trace.training)), []).append(trace)
    kept = []
    for first, *others in groups.values():
        if others and not first.findings and all(not t.findings and _meaning(t) == _meaning(first) for t in others):
            first.filled, others = {}, []
        kept += [first, *others]
    return [trace for trace in traces if trace in kept]


def capture_model(
    model: Any,
    examples: list[Example],
    capture: Callable[[Request], Captured] = capture_function,
    purpose: Purpose | None = None,
) -> CapturedModel:
    """`capture` makes the programs of each Function."""
    knowledge, policy = Knowledge(capture, purpose or Purpose()), Policy()
    while True:
        states, explorer = dict(knowledge.states), _Explorer(model, knowledge, policy)
        captured = explorer.explore(examples)
        # An assigned attribute must be an input from the start, so a new one outdates every trace so far.
        if states != knowledge.states:
            policy = Policy()
            continue
        learnt, lasting = policy.learnt(), explorer.lasting_write()
        if lasting is None or policy.learnt() == learnt:
            break
    captured.states, captured.replaced = states, knowledge.replaced
    found = [finding for trace in captured.traces for finding in trace.findings]
    found += [lasting.refusal()] if lasting else []
    in_functions = [finding for trace in captured.traces for finding in trace.function_findings]
    hooks = registered_hooks(model) if knowledge.purpose.gradients else []
    blamed = {finding.cause for finding in hooks}
    captured.findings = list(
        dict.fromkeys(hooks + [f for f in found if f.cause not in blamed or f.code != codes.HOOK.number])
    )
    captured.fatal = [f for f in captured.findings if f in in_functions or f.code == codes.HOOK.number]
    return captured
