"""Captures a model: a trace for each example, in each mode, and for each shape that its state goes through."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._findings import codes
from .._findings.errors import summary
from .._findings.finding import Finding, method_at
from .._objects.members import Path, attribute_of, modules_of, registered_hooks, set_mode
from .._objects.state import Snapshot, random_state_preserved
from .._torch_private.graphs import is_exported
from .attempts import settled
from .errors import facts_of
from .function import Captured, capture_function
from .function_recording import Request
from .model_recording import Example, Knowledge, ModelRecording, State, Trace, Use
from .policy import Policy
from .recorder import Refused

MAX_STATE_SHAPES = 8


@dataclass
class CapturedModel:
    traces: list[Trace] = field(default_factory=list)
    states: dict[Path, State] = field(default_factory=dict)
    # The examples that ran, each with the method that takes it.
    examples: list[Example] = field(default_factory=list)
    # Methods marked for export that no example fits.
    unreached: list[str] = field(default_factory=list)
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
    def __init__(self, model: Any, knowledge: Knowledge) -> None:
        self.model, self.knowledge, self.policy = model, knowledge, Policy()

    def trace(self, example: Example, seeds: dict[Path, torch.Tensor]) -> Trace:
        """A failed trace has findings."""
        trace, error = self._attempt(example, seeds, self.policy)
        if error is not None and not trace.findings:
            second, again = self._attempt(example, seeds, Policy(concrete=True))
            if again is None:
                return second
            where = facts_of(error).raised_at or method_at(self.model, example.method)
            trace.findings.append(codes.CONSTRUCT(f"this can't be recorded ({summary(error)})", where))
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
        if traces[0].raised:
            return traces
        modules = dict(modules_of(self.model))
        for training in (True, False):
            before = Snapshot().add(self.model)
            try:
                set_mode(self.model, training)
                served = any(all(modules[p].training == flag for p, flag in t.training.items()) for t in traces)
                if not served and not (trace := self.trace(example, seeds)).raised:
                    traces.append(trace)
            finally:
                before.restore()
        return traces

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
        for example in examples:
            if not any(example.args is used.args for used in captured.examples):
                captured.traces.append(failed[id(example.args)])
                captured.examples.append(example)
        reached = {example.method for example in captured.examples}
        captured.unreached = [name for name in exported_methods(self.model) if name not in reached]
        return captured


def capture_model(
    model: Any, examples: list[Example], capture: Callable[[Request], Captured] = capture_function
) -> CapturedModel:
    """`capture` makes the programs of each Function."""
    knowledge = Knowledge(capture)
    while True:
        # An assigned attribute must be an input from the start, so a new one outdates every trace so far.
        states = dict(knowledge.states)
        captured = _Explorer(model, knowledge).explore(examples)
        if states == knowledge.states:
            break
    captured.states = states
    found = [finding for trace in captured.traces for finding in trace.findings]
    in_functions = [finding for trace in captured.traces for finding in trace.function_findings]
    hooks = registered_hooks(model)
    blamed = {finding.cause for finding in hooks}
    captured.findings = list(
        dict.fromkeys(hooks + [f for f in found if f.cause not in blamed or f.code != codes.HOOK.number])
    )
    captured.fatal = [f for f in captured.findings if f in in_functions or f.code == codes.HOOK.number]
    return captured
