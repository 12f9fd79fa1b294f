"""The findings of a run: shown as they come, folded when they repeat, and kept in a report."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._findings.errors import summary
from .._findings.finding import Finding, Location
from .._findings.sources import PACKAGE_FOLDER
from .._report.plot import Mark, Plot
from .._report.report import Report
from .._report.terminal import show
from .._support import change_behind, changed
from .._torch_private.changes import is_tested_torch
from . import codes
from .evidence.sites import raised_in
from .history import History
from .wording import count

_MOST_FINDINGS = 50
_ORDER = ("error", "warning", "note")


class Stop(BaseException):
    """Ends a run under `--stop`. Like KeyboardInterrupt, it passes through `except Exception`."""


def tell(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        show(text, sys.stderr)


@dataclass
class _Entry:
    finding: Finding
    last_step: int
    later_steps: int = 0

    def folded(self) -> Finding:
        again = f" (seen again in {count(self.later_steps, 'later step')})" if self.later_steps else ""
        return replace(self.finding, message=self.finding.message + again)


class DoctorReport(Report):
    def __init__(self, subject: str) -> None:
        super().__init__(subject=subject)
        self._history, self._steps = History(), 0
        self._rank: int | None = None

    def _facts(self) -> dict[str, Any]:
        return {"steps": self._steps, "rank": self._rank}

    def _plots(self) -> list[Plot]:
        marks = [Mark(finding.step, index) for index, finding in enumerate(self.findings) if finding.step]
        return self._history.plots(marks)

    def _scope(self) -> str:
        return count(self._steps, "step") + ("" if self._rank is None else f" of rank {self._rank}")


def _rank() -> int | None:
    """None unless there are several."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank()) if distributed.get_world_size() > 1 else None
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1" else None


class Ledger:
    def __init__(self, subject: str, *, stop: bool = False) -> None:
        self.report = DoctorReport(subject)
        self.history = self.report._history
        self.stops = stop
        self.on_change: Callable[[], None] = lambda: None
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._has_error = False
        # Whether all the probes have gone in.
        self.watching = False
        self.reached(0)

    @property
    def rank(self) -> int | None:
        return self.report._rank

    def reached(self, steps: int) -> None:
        self.report._steps = steps
        if steps <= 1 and self.report._rank is None:
            self.report._rank = _rank()

    @staticmethod
    def _key(finding: Finding) -> tuple[Any, ...]:
        return (finding.code, finding.cause.file, finding.cause.line) if finding.cause else (finding.code,)

    def has(self, kind: str) -> bool:
        return any(finding.severity != "note" and finding.kind == kind for finding in self.report.findings)

    def has_error_in(self, step: int | None = None) -> bool:
        """In that step, or in any."""
        errors = (entry for entry in list(self._entries.values()) if entry.finding.severity == "error")
        return any(step in (None, entry.last_step) for entry in errors)

    def add(self, finding: Finding, step: int | None, *, counted: bool = True) -> None:
        """A finding of the same rule at the same line is a repeat, unless it is graver."""
        entry = self._entries.get(self._key(finding))
        if entry is not None and _ORDER.index(finding.severity) >= _ORDER.index(entry.finding.severity):
            if counted and step is not None and step > entry.last_step:
                entry.last_step, entry.later_steps = step, entry.later_steps + 1
            return
        if len(self._entries) >= _MOST_FINDINGS and (self._has_error or finding.severity != "error"):
            return
        finding = replace(finding, step=step, rank=self.rank)
        self._entries[self._key(finding)] = _Entry(finding, step or 0)
        self._has_error |= finding.severity == "error"
        tell(f"\n{finding}\n")
        self.publish()

    def absorb(self, code: str, cause: Location | None) -> bool:
        """Drops such a finding, for one that says more about the same line. False if there is none."""
        return cause is not None and self._entries.pop((code, cause.file, cause.line), None) is not None

    def withdraw(self, finding: Finding, reason: str) -> None:
        if self._entries.pop(self._key(finding), None) is not None:
            place = f" at {finding.cause.brief}" if finding.cause else ""
            tell(f"gradwright doctor: the {finding.code}{place} is withdrawn: {reason}")
            self.publish()

    def publish(self) -> None:
        """Errors come first, and within a severity the earliest, which the later ones may follow from."""
        findings = [entry.folded() for entry in list(self._entries.values())]
        self.report.findings = sorted(findings, key=lambda finding: _ORDER.index(finding.severity))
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
