"""The findings of a run: shown as they come, folded when they repeat, and kept in a report."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._findings.errors import summary
from .._findings.finding import Finding, Location
from .._findings.ignoring import Ignored, as_note
from .._findings.sources import PACKAGE_FOLDER
from .._report.grid import Grid
from .._report.plot import Mark, Plot
from .._report.report import SEVERITIES, Report, by_severity
from .._report.terminal import show
from .._support import change_behind, changed
from .._torch_private.changes import is_tested_torch
from . import codes
from .evidence.sites import raised_in
from .history import History
from .settings import Settings
from .wording import count

_MOST_FINDINGS = 50
_IGNORED, _EXPECTED = "ignored", "expected by the test"


class Stop(BaseException):
    """Ends a run under `--stop`. Like KeyboardInterrupt, it passes through `except Exception`."""


def tell(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        show(text, sys.stderr)


def _error_stream() -> tuple[Any, ...]:
    """Changes when standard error is captured, as pytest does while a test runs."""
    try:
        status = os.fstat(2)
    except OSError:
        return (id(sys.stderr),)
    return id(sys.stderr), status.st_dev, status.st_ino


@dataclass
class _Entry:
    finding: Finding
    last_step: int
    later_steps: int = 0
    # Why the report has it as a note. The diagnoses still count it, so that its consequences stay folded.
    excuse: str = ""
    # Whether the user has seen it, and whether PyTorch raised an exception for it.
    shown: bool = False
    raised: bool = False

    def folded(self) -> Finding:
        again = f" (seen again in {count(self.later_steps, 'later step')})" if self.later_steps else ""
        finding = replace(self.finding, message=self.finding.message + again)
        return as_note(finding, self.excuse) if self.excuse else finding


@dataclass(frozen=True)
class Summary:
    """What a worker hands to the process that started it."""

    entries: list[_Entry]
    steps: int
    history: History
    grids: list[Grid]
    checked: list[str]
    is_final: bool


class DoctorReport(Report):
    def __init__(self, subject: str) -> None:
        super().__init__(subject=subject)
        self._history, self._steps = History(), 0
        self._rank: int | None = None
        self._pictures: list[Grid] = []
        # The Functions that were checked, and how many workers trained.
        self._checked: list[str] = []
        self._workers = 0

    def _grids(self) -> list[Grid]:
        return self._pictures

    def _facts(self) -> dict[str, Any]:
        return {"steps": self._steps, "rank": self._rank}

    def _plots(self) -> list[Plot]:
        marks = [Mark(finding.step, index) for index, finding in enumerate(self.findings) if finding.step]
        return self._history.plots(marks)

    def _scope(self) -> str:
        rank = "" if self._rank is None else f" of rank {self._rank}"
        workers = f", with {count(self._workers, 'worker')}" if self._workers else ""
        checked = f", and checked {', '.join(self._checked)}" if self._checked else ""
        return count(self._steps, "step") + rank + workers + checked


def _rank() -> int | None:
    """None unless there are several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank()) if distributed.get_world_size() > 1 else None
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1" else None


class Ledger:
    def __init__(self, subject: str, settings: Settings, *, quiet: bool = False) -> None:
        """A `quiet` one shows nothing as it comes."""
        self.report = DoctorReport(subject)
        self.history = self.report._history
        self.stops, self._ignored, self._quiet = settings.stop, Ignored(settings.ignore), quiet
        self.on_change: Callable[[], None] = lambda: None
        # Whether the code that is running is meant to fail, as inside `pytest.raises`.
        self.is_expected: Callable[[], bool] = bool
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._has_error = False
        # Whether all the probes have gone in.
        self.watching = False
        self._stream = _error_stream()
        self.reached(0)

    @property
    def rank(self) -> int | None:
        return self.report._rank

    def reached(self, steps: int) -> None:
        self.report._steps = steps
        if steps <= 1 and self.report._rank is None:
            self.report._rank = _rank()
        if steps == 1:
            self.on_change()

    @staticmethod
    def _key(finding: Finding) -> tuple[Any, ...]:
        return (finding.code, finding.cause.file, finding.cause.line) if finding.cause else (finding.code,)

    def has(self, kind: str) -> bool:
        return self.first(kind) is not None

    def first(self, kind: str) -> Finding | None:
        """Of that kind, and worse than a note."""
        findings = (entry.finding for entry in list(self._entries.values()))
        return next((finding for finding in findings if finding.severity != "note" and finding.kind == kind), None)

    def knows(self, finding: Finding) -> bool:
        return self._key(finding) in self._entries

    def last_trouble(self) -> int | None:
        """The latest step with an error or a NaN. What goes wrong after those may only follow from them."""
        entries = [e for e in list(self._entries.values()) if e.finding.severity != "note"]
        steps = (e.last_step for e in entries if e.finding.severity == "error" or e.finding.kind == "nonfinite")
        return max(steps, default=None)

    def has_error_in(self, step: int | None = None) -> bool:
        """In that step, or in any."""
        errors = (entry for entry in list(self._entries.values()) if entry.finding.severity == "error")
        return any(step in (None, entry.last_step) for entry in errors)

    def add(self, finding: Finding, step: int | None, *, counted: bool = True) -> None:
        """A finding of the same rule at the same line is a repeat, unless it is graver."""
        entry = self._entries.get(self._key(finding))
        is_repeat = entry is not None and SEVERITIES.index(finding.severity) >= SEVERITIES.index(entry.finding.severity)
        if entry is not None and entry.excuse == _EXPECTED and step is not None and not self.is_expected():
            is_repeat = False
        if entry is not None and is_repeat:
            if counted and step is not None and step > entry.last_step:
                entry.last_step, entry.later_steps = step, entry.later_steps + 1
            return
        if len(self._entries) >= _MOST_FINDINGS and (self._has_error or finding.severity != "error"):
            return
        finding = replace(finding, step=step, rank=self.rank)
        excuse = _IGNORED if self._ignored.covers(finding) else _EXPECTED if self.is_expected() else ""
        entry = self._entries[self._key(finding)] = _Entry(finding, step or 0, excuse=excuse)
        self._has_error |= finding.severity == "error" and not excuse
        if not (excuse or self._quiet):
            tell(f"\n{finding}\n")
            entry.shown = _error_stream() == self._stream
        self.publish()

    def show_the_unseen(self) -> None:
        """At the end: those that were told while standard error was captured, or by a worker that had none."""
        for entry in list(self._entries.values()):
            if not (entry.shown or entry.excuse or self._quiet):
                tell(f"\n{entry.folded()}\n")
                entry.shown = True

    def backward_raised(self, step: int) -> None:
        for entry in list(self._entries.values()):
            entry.raised |= entry.finding.severity == "error" and entry.last_step == step

    def excuse_the_raised(self) -> None:
        """For a test that has passed, and so has caught those exceptions."""
        for entry in list(self._entries.values()):
            entry.excuse = entry.excuse or (_EXPECTED if entry.raised else "")
        self.publish()

    def summary(self, *, is_final: bool) -> Summary:
        report = self.report
        entries = list(self._entries.values())
        return Summary(entries, report._steps, report._history, report._pictures, report._checked, is_final)

    def take_in(self, worker: Summary) -> None:
        """Several workers mostly find the same. The curves are those of the process that trained longest."""
        report = self.report
        for entry in worker.entries:
            own = self._entries.setdefault(self._key(entry.finding), entry)
            if SEVERITIES.index(entry.folded().severity) < SEVERITIES.index(own.folded().severity):
                self._entries[self._key(entry.finding)] = entry
        report._workers += worker.steps > 0
        report._checked = list(dict.fromkeys([*report._checked, *worker.checked]))
        if worker.steps > report._steps:
            report._steps, report._history, report._pictures = worker.steps, worker.history, worker.grids

    def absorb(self, code: str, cause: Location | None) -> bool:
        """Drops such a finding, for one that says more about the same line. False if there is none."""
        return cause is not None and self._entries.pop((code, cause.file, cause.line), None) is not None

    def withdraw(self, finding: Finding, reason: str) -> None:
        if (entry := self._entries.pop(self._key(finding), None)) is not None:
            if not (entry.excuse or self._quiet):
                place = f" at {finding.cause.brief}" if finding.cause else ""
                tell(f"gradwright doctor: the {finding.code}{place} is withdrawn: {reason}")
            self.publish()

    def publish(self) -> None:
        """Errors come first, and within a severity the earliest, which the later ones may follow from."""
        self.report.findings = by_severity(entry.folded() for entry in list(self._entries.values()))
        self.on_change()

    def fault(self, error: Exception) -> None:
        ours = [site for _, site in raised_in(error) if site.code.co_filename.startswith(PACKAGE_FOLDER)]
        place = f" in {ours[0].at().brief}" if ours else ""
        message = f"the doctor failed{place} with {summary(error)}"
        advice = "The script is not affected, but some trouble may go unnoticed. Please report this."
        # A run that went unwatched must not pass for a clean one.
        finding = codes.OWN_FAULT(message, help=advice, severity="" if self.watching else "error")
        if "torch" in sys.modules and not is_tested_torch():
            finding = changed(message)
        self.add(change_behind(error) or finding, None)

    def stop_if_due(self) -> None:
        if self.stops and self._has_error:
            raise Stop
