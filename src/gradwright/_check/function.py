"""The check of one Function, on one example."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from .._contract import codes
from .._contract.call import is_differentiable
from .._contract.legacy import legacy
from .._contract.observe import observing
from .._findings.errors import summary
from .._findings.finding import Finding, blame, defined_at
from . import (
    elsewhere,
    frozen_inputs,
    gradient,
    higher_order,
    interleaved,
    jvp,
    layout,
    leak,
    nested_inputs,
    nonfinite,
    placeholder,
    repeatable,
    reused_buffer,
    shapes,
    unused_output,
    zeros,
)
from .comparison import TOLERANCE
from .isolation import isolated
from .raised import raised_at
from .report import NOT_CHECKED, CheckReport
from .sharing import Sharing
from .subject import Subject, in_best_precision
from .watched import Held, Watch, Watched, watch, writes_elsewhere


def _tolerance(subject: Subject) -> float:
    """A backward can't be more exact than what it reads, and some save a rounded copy for the memory."""
    with observing(listener := Watch(subject.function), also=subject.function):
        subject.survey()
    return max([TOLERANCE, *(2 * held.eps for held in listener.held)])


def _scope(found: gradient.Gradient) -> str:
    """What was compared, in words."""
    if not found.compared:
        return NOT_CHECKED
    scope = f"gradient for {', '.join(found.compared)}"
    if not found.exact or found.differs or not found.decided or any(f.severity != "note" for f in found.findings):
        return f"checked the {scope}"
    dtype = str(max(found.exact, key=lambda pair: pair.eps).like.dtype).removeprefix("torch.")
    precision = f"{found.precision:.0e}".replace("e-0", "e-")
    return f"{scope} right to {precision} on {dtype} inputs"


class _Check:
    def __init__(self, subject: Subject, watched: Watched, surrogate: Collection[int], order: int) -> None:
        self._subject, self._surrogate, self._order = subject, surrogate, order
        self._held: list[Held] = watched.held
        self.findings, self.scope = watched.findings, NOT_CHECKED

    def _has(self, code: Any) -> bool:
        return any(finding.code == code.number for finding in self.findings)

    def _attempt(self, what: str, rule: Callable[[], Iterable[Finding]]) -> None:
        """The Function ran once. If it now raises where a rule doesn't expect it, that rule has no answer."""
        try:
            self.findings += rule()
        except Exception as error:
            if blame(error) is None and not isinstance(error, RuntimeError):
                raise
            message = f"{what} could not be checked: {self._subject.name} raised {summary(error)}"
            self.findings.append(codes.UNDECIDED(message, raised_at(error), help="See that it can run more than once."))
        self._subject.state.restore()

    def run(self, given: tuple[Any, ...]) -> None:
        subject, known = self._subject, {finding.code for finding in self.findings}
        for index, finding in enumerate(self.findings):
            if finding.code == codes.OUTPUT_ON_CTX.number:
                self.findings[index] = dataclasses.replace(finding, message=finding.message + leak.measured(subject))
                break
        self._attempt("overwrites", lambda: [f for f in writes_elsewhere(subject) if f.code not in known])
        self._attempt("NaN", lambda: nonfinite.judge(subject))
        precise = in_best_precision(subject)
        # The other rules compare two runs, which tells nothing where both give zeros.
        telling = zeros.most_telling(subject)
        telling_precise = precise if telling is subject else in_best_precision(telling)
        # With other random numbers in backward, a wrong gradient is only the consequence.
        if not self._has(codes.REDRAWN):
            self._attempt("the gradient", lambda: self._derivatives(precise, telling_precise))
        self._attempt("state between calls", lambda: interleaved.judge(telling))
        if not self._has(codes.SHARED_STATE):
            self._attempt("reused buffers", lambda: reused_buffer.judge(telling))
        if not self._has(codes.SAVED_OVERWRITTEN):
            self._attempt("a second backward", lambda: repeatable.judge(telling))
        self._attempt("other layouts", lambda: layout.judge(telling_precise, self._has(codes.GRADIENT_OVERWRITTEN)))
        self._attempt("unused outputs", lambda: unused_output.judge(telling))
        self._attempt("frozen inputs", lambda: frozen_inputs.judge(telling))
        self._attempt("nested inputs", lambda: nested_inputs.judge(telling, given))
        self._attempt("placeholders", lambda: placeholder.judge(subject))

    def _with_variety(self, subject: Subject, first: gradient.Gradient, tolerance: float) -> list[Finding]:
        """The findings for a gradient that has passed on the example, once other values have been tried."""
        if (variety := elsewhere.with_variety(subject)) is not None:
            varied, alike = variety
            # The Function need not run there.
            with contextlib.suppress(Exception):
                second = gradient.judge(varied, self._surrogate, tolerance).findings
                if wrong := [finding for finding in second if finding.code == codes.WRONG_GRADIENT.number]:
                    when = f". The example hides that, with {alike}"
                    return [dataclasses.replace(finding, message=finding.message + when) for finding in wrong]
        return [*first.findings, *elsewhere.judge(subject, first.exact, tolerance)]

    def _with_right_backward(self, subject: Subject, found: gradient.Gradient, tolerance: float) -> list[Finding]:
        """The first wrong gradient gets the code for all of them."""
        wrong = [f for f in found.findings if f.code == codes.WRONG_GRADIENT.number and f.severity == "error"]
        if not wrong:
            return found.findings
        from .derived.backward import right_backward

        code = right_backward(subject, {*self._surrogate, *found.surrogates}, tolerance)
        with_code = dataclasses.replace(wrong[0], help=f"{wrong[0].help}\n{code}") if code else wrong[0]
        return [with_code if finding is wrong[0] else finding for finding in found.findings]

    def _derivatives(self, subject: Subject, telling: Subject) -> Iterable[Finding]:
        tolerance = _tolerance(subject)
        first = gradient.judge(subject, self._surrogate, tolerance)
        undeclared = set(subject.sources).difference(self._surrogate)
        if undeclared and all(finding.severity == "note" for finding in first.findings):
            first.findings = self._with_variety(subject, first, tolerance)
        yield from self._with_right_backward(subject, first, tolerance)
        if all(finding.severity == "note" for finding in first.findings):
            yield from shapes.judge(subject, first.exact, tolerance)
        self.scope = _scope(first)
        yield from jvp.judge(subject, first.exact, tolerance)
        if self._order == 1 and (first.differs or not first.exact):
            return
        telling.restores = subject.restores
        found = higher_order.obstacle(telling, self._held, max(self._order, 2), tolerance, quick=self._order == 1)
        if found is not None and (finding := higher_order.finding(subject.name, found, self._order)):
            yield finding


def check_function(function: Any, args: tuple[Any, ...], surrogate: Collection[int], order: int) -> CheckReport:
    """`surrogate` has the positions of the arguments whose gradient differs from the derivative on purpose."""
    floating = [position for position, arg in enumerate(args) if is_differentiable(arg)]
    asked = [position for position in floating if args[position].requires_grad]
    sources = [position for position in asked or floating if args[position].layout is torch.strided]
    findings = [
        codes.UNDECIDED(f"argument {i} is sparse, and its gradient is not checked", defined_at(function.forward))
        for i in asked or floating * (not sources)
        if i not in sources
    ]
    if not sources:
        return CheckReport(findings, function.__name__, [], NOT_CHECKED, None)
    with isolated(function, args) as state:
        sharing = Sharing(function, args, sources, state)
        if sharing.obstacles:
            return CheckReport(findings + sharing.obstacles, function.__name__, [], NOT_CHECKED, None)
        subject = sharing.subject(sources)
        watched = watch(subject)
        if not asked and any(grad is not None for grad in watched.grads or ()):
            sources = [i for i, grad in zip(subject.sources, watched.grads or (), strict=True) if grad is not None]
            subject = sharing.subject(sources)
            watched = watch(subject)
        if (old := legacy(function)) is not None:
            # Without state from `__init__`, `apply` still runs it. Otherwise its failure is only a consequence.
            runs = watched.grads is not None
            findings.append(dataclasses.replace(old, severity="warning") if runs else old)
            watched.findings = [finding for finding in watched.findings if finding.code != codes.RAISES.number]
        work = _Check(subject, watched, surrogate, order)
        if watched.grads is not None:
            work.run(args)
        reached = list(state.surroundings.tensors.values())
    runnable = subject if watched.grads is not None else None
    return CheckReport(findings + work.findings, subject.name, watched.held, work.scope, runnable, reached)
