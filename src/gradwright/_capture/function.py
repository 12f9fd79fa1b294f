"""Captures a Function: one program for each way that it treats `requires_grad`, each checked against eager."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._contract.late import REFUSAL, has_late
from .._findings import codes
from .._findings.errors import Unsupported, summary
from .._findings.finding import Finding, defined_at
from .._ir import interpret
from .._ir.graph import Depends
from .._ir.passes.variants import covers
from .._ir.program import Program
from .._objects.compare import difference
from .._objects.state import MISSING, neutral_context, random_state_preserved
from .._support import raise_if_from_change
from .._torch_private.apply import intercept_apply, stock_apply
from .._torch_private.modes import pack_hook
from .attempts import settled
from .cross_check import can_arrange, observe
from .errors import facts_of
from .function_recording import FunctionRecording, Request
from .identities import FoundSameTensor, Identities
from .items import Items
from .policy import Policy
from .recorder import Refused
from .signature import can_require_grad, fill, template_key
from .transparency import is_transparent
from .world import Read

MAX_PROGRAMS = 64
MAX_NESTING = 4


@dataclass(eq=False)
class Captured:
    """A program's inputs are the values for the holes of `template`, followed by `lifted`."""

    function: Any
    template: tuple[Any, ...]
    # The first whose `needs` hold applies.
    programs: tuple[Program, ...] = ()
    identities: Identities = field(default_factory=Identities)
    output_template: Any = MISSING
    reads: list[Read] = field(default_factory=list)
    late_reads: list[Read] = field(default_factory=list)
    # By `id`: the objects whose reads were logged, and those among them that no other can stand in for.
    watched: dict[int, Any] = field(default_factory=dict)
    pinned: set[int] = field(default_factory=set)
    kept_arguments: set[int] = field(default_factory=set)
    # For each program and each of those positions: the `Items` that backward reads, or None for all.
    kept_items: list[tuple[int, Items | None]] = field(default_factory=list)
    # Attributes that no tensor among the arguments may have.
    absent: set[str] = field(default_factory=set)
    ran_unseen: bool = False
    # Whether every program saves the tensors that the Function saves, so that one can recompute them for the other.
    saves_alike: bool = True

    @property
    def lifted(self) -> list[torch.Tensor]:
        return self.identities.lifted

    @property
    def replaceable(self) -> set[int]:
        """The `id` of each object that matters only through the attributes in `reads`."""
        return self.watched.keys() - self.pinned

    @property
    def specific_to(self) -> Depends:
        """What another call must share with the example for every guard to hold."""
        if self.programs[0].opaque is not None:
            return Depends.SIZES
        conditions = [guard.args[0] for program in self.programs for guard in program.guards]
        return max((getattr(condition, "depends", Depends.TYPES) for condition in conditions), default=Depends.TYPES)


class FunctionRefused(Unsupported):
    """The refusal of one Function.

    `output` is what forward returned on the example, or MISSING: a model can go on with it to find more.
    """

    output: Any = MISSING


def capture_function(request: Request) -> Captured:
    """Raises `FunctionRefused`, with every construct that stands in the way."""
    if has_late(request.template):
        where = defined_at(request.function.forward)
        raise FunctionRefused(codes.CONSTRUCT(REFUSAL[0], where, help=REFUSAL[1]))
    with _neutral(), intercept_apply(None):
        try:
            return _captured(request)
        except FunctionRefused:
            # Only other flags than the example's may lead to what can't be recorded.
            if request.purpose is None or all(request.examples[index].requires_grad for index in _free(request)):
                raise
            with contextlib.suppress(FunctionRefused):
                if (captured := _captured(request, only_as_in_example=True)).programs[0].needs:
                    return captured
            raise


def _captured(request: Request, *, only_as_in_example: bool = False) -> Captured:
    try:
        return _Capture(request, Policy()).run(only_as_in_example)
    except _Diverged as first:
        try:
            return _Capture(request, Policy(concrete=True)).run(only_as_in_example)
        except _Diverged:
            raise FunctionRefused(first.finding) from None


def _free(request: Request) -> list[int]:
    """The inputs that may or may not need a gradient."""
    return [index for index in request.tracked if can_require_grad(request.examples[index])]


def _neutral() -> contextlib.AbstractContextManager[None]:
    """`torch.func` doesn't run under hooks, so ours are used only to set the caller's aside."""
    return neutral_context(own_hooks=pack_hook() is not None)


class _Diverged(Exception):
    """The recording failed or differs from eager, perhaps only because of its symbolic values."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class _Capture:
    def __init__(self, request: Request, policy: Policy, assumed: frozenset[Any] = frozenset()) -> None:
        self.request, self.policy, self.assumed = request, policy, assumed
        self.proofs: dict[Any, list[Read] | None] = {}
        self.captured = Captured(request.function, request.template)
        self.free = _free(request)
        self.recording: FunctionRecording

    def run(self, only_as_in_example: bool = False) -> Captured:
        while True:
            count = len(self.captured.lifted)
            try:
                programs, complete = (self._as_in_example(), False) if only_as_in_example else self._explore()
            except FoundSameTensor:
                continue
            # Every program takes the same inputs, so one that finds a new tensor outdates those before it.
            if len(programs) == 1 or len(self.captured.lifted) == count:
                break
        general = programs[0]
        if complete and len(programs) > 1:
            programs = [p for p in programs[1:] if not covers(general, p)] + [replace(general, needs=())]
        self.captured.programs = tuple(programs)
        return self.captured

    def _as_in_example(self) -> list[Program]:
        """For the example's flags, and for inference."""
        tracked, examples = self.request.tracked, self.request.examples
        first = self._program({index: examples[index].requires_grad for index in tracked})
        first = replace(first, notes=("the same inputs need a gradient as in the example, or none does", *first.notes))
        is_enough = not any(flag for _, flag in first.needs)
        return [first] if is_enough else [first, self._program(dict.fromkeys(tracked, False))]

    def _explore(self) -> tuple[list[Program], bool]:
        """Walk the tree of the Function's decisions on `requires_grad`, starting where every input needs a gradient."""
        request = self.request
        programs: list[Program] = []
        pending: list[dict[int, bool]] = [{}]
        while pending and len(programs) < MAX_PROGRAMS:
            fixed = pending.pop(0)
            programs.append(self._program({index: fixed.get(index, index in self.free) for index in request.tracked}))
            decisions = list(programs[-1].needs)
            for position, (index, flag) in enumerate(decisions):
                if flag and index not in fixed:
                    pending.append({**fixed, **dict(decisions[:position]), index: False})
        if pending:
            programs.append(self._program({index: request.examples[index].requires_grad for index in request.tracked}))
            programs[0] = replace(programs[0], notes=("only some requires_grad flags are served", *programs[0].notes))
        fixed_by_dtype = any(index not in self.free for program in programs for index, _ in program.needs)
        return programs, not pending and not fixed_by_dtype

    def _record(self, flags: dict[int, bool]) -> Program:
        self.recording = FunctionRecording(self.request, self.policy, flags, self.captured.identities, self._prove)
        return self.recording.record()

    def _inner(self, function: Any, template: tuple[Any, ...], examples: list[Any]) -> Request:
        """For a Function that this one calls."""
        purpose = self.request.purpose and replace(self.request.purpose, gradients=True)
        return Request(function, template, examples, purpose=purpose, replaced=self.request.replaced)

    def _prove(self, function: Any, template: tuple[Any, ...], examples: list[Any]) -> list[Read] | None:
        """A Function whose proof is under way counts as transparent: that is the induction over orders."""
        key = function, template_key(template)
        if key in self.assumed:
            return []
        if key not in self.proofs and len(self.assumed) < MAX_NESTING:
            self.proofs[key] = None
            with contextlib.suppress(FunctionRefused, _Diverged), _neutral(), intercept_apply(None):
                inner = _Capture(self._inner(function, template, examples), Policy(), self.assumed | {key}).run()
                if not inner.identities.outside and all(map(is_transparent, inner.programs)):
                    self.proofs[key] = inner.reads
        return self.proofs.get(key)

    def _program(self, flags: dict[int, bool]) -> Program:
        program, failure = None, None
        try:
            with random_state_preserved():
                program = settled(self.policy, lambda: self._record(flags))
        except Refused:
            pass
        except Exception as error:
            failure = error
        recording, captured = self.recording, self.captured
        if recording.recorder.findings:
            refusal = FunctionRefused(*recording.recorder.findings)
            if recording.output_template is not MISSING:
                refusal.output = fill(recording.output_template, recording.output_examples)
            raise refusal
        if captured.output_template not in (MISSING, recording.output_template) and program is not None:
            failure = TypeError("what forward returns depends on requires_grad")
        captured.output_template = recording.output_template
        captured.reads += recording.world.reads.values()
        watched = {id(value): value for value in recording.world.snapshot.objects()}
        captured.watched.update(watched)
        captured.pinned.update(watched.keys() & recording.world.pinned.keys())
        captured.late_reads += recording.late_reads
        for position, part in recording.kept_arguments:
            captured.kept_arguments.add(position)
            captured.kept_items.append((position, part if type(part) is Items else None))
        captured.absent |= recording.recorder.absent
        captured.ran_unseen |= recording.world.ran_unseen
        captured.saves_alike &= program is not None and sum(program.saved) == recording.saved_count
        program = self._checked(program, flags, failure or recording.backward_error)
        if program.nested_call and self.request.twice:
            program.with_calls = self._with_calls(program, flags)
        return program

    def _with_calls(self, program: Program, flags: dict[int, bool]) -> Program | None:
        def programs_of(function: Any, template: tuple[Any, ...], examples: list[Any]) -> tuple[Any, Any]:
            inner = capture_function(self._inner(function, template, examples))
            if inner.identities.outside:
                raise Refused
            return inner.programs, inner.output_template

        def record() -> Program:
            identities = self.captured.identities
            own = replace(identities, lifted=[*identities.lifted], shared={**identities.shared})
            recording = FunctionRecording(self.request, policy, flags, own, self._prove)
            recording.programs_of = programs_of
            twin = recording.record()
            if recording.recorder.findings or recording.backward_error:
                raise Refused
            return twin

        policy = Policy(concrete=self.policy.concrete)
        try:
            with random_state_preserved():
                twin = settled(policy, record)
        except (Exception, Refused, FoundSameTensor):
            return None
        fits = len(twin.inputs) == len(program.inputs) and set(twin.needs) <= set(program.needs)
        return twin if fits and not twin.nested_call else None

    def _checked(self, program: Program | None, flags: dict[int, bool], failure: Exception | None) -> Program:
        request, captured = self.request, self.captured
        name, where = request.function.__name__, defined_at(request.function.forward)
        at = (facts_of(failure).raised_at if failure is not None else None) or where
        apply = stock_apply(request.function)
        if not can_arrange(flags, captured.identities) and program is not None and failure is None:
            return program
        try:
            expected = observe(
                lambda values: apply(*fill(request.template, values)), request, flags, captured.identities
            )
        except Exception as error:
            raise FunctionRefused(codes.EAGER_FAILS(f"{name} fails in eager: {summary(error)}", at)) from error
        if failure is not None and (program is None or isinstance(expected["gradients"], tuple)):
            raise_if_from_change(failure)
            raise _Diverged(codes.CONSTRUCT(f"this can't be recorded ({summary(failure)})", at))
        assert program is not None

        def recorded(values: list[Any]) -> Any:
            return fill(captured.output_template, interpret.apply(program, [*values, *captured.lifted]))

        problem: object
        try:
            problem = difference(observe(recorded, request, flags, captured.identities), expected)
        except Exception as error:
            problem = summary(error)
        if problem:
            raise _Diverged(codes.MISMATCH(f"the recording of {name} differs from eager in {problem}", where))
        return program
