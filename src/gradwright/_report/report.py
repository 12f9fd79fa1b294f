"""What `check` and the doctor return."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from .._findings.errors import GradwrightError
from .._findings.finding import Finding
from .._findings.text import neutral
from .grid import Grid
from .plot import Plot
from .table import Table

FORMAT = 1
SEVERITIES = ("error", "warning", "note")


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Without repeats, and otherwise in the order given."""
    return sorted(dict.fromkeys(findings), key=lambda finding: SEVERITIES.index(finding.severity))


class Report:
    """Findings, with the root cause first."""

    def __init__(self, findings: Iterable[Finding] = (), *, subject: str = "") -> None:
        self.findings = list(findings)
        self._subject = subject

    @property
    def ok(self) -> bool:
        """Whether there is nothing worse than a note."""
        return all(finding.severity == "note" for finding in self.findings)

    def raise_if_failed(self) -> None:
        """Unless `ok`, raise a `GradwrightError` with the errors and warnings."""
        __tracebackhide__ = True  # pytest then shows the test's line, and not this one.
        if not self.ok:
            raise GradwrightError(*(finding for finding in self.findings if finding.severity != "note"))

    def to_json(self) -> str:
        facts = self._facts()
        findings = [asdict(finding) for finding in self.findings]
        return json.dumps({"format": FORMAT, "subject": self._subject, **facts, "findings": findings}, indent=2)

    def to_html(self) -> str:
        """One page that needs no other file."""
        return self._html(page=True)

    def _repr_html_(self) -> str:
        return self._html(page=False)

    def _html(self, page: bool) -> str:
        from .html import render

        parts = self._tables(), self._plots(), self._grids()
        return render(self._subject, self._verdict(), self._listed(), *parts, page)

    def __str__(self) -> str:
        last = f"{self._subject}: {self._verdict()}" if self._subject else self._verdict()
        return neutral("\n\n".join([*map(str, self._listed()), *map(str, self._tables()), last]))

    __repr__ = __str__

    def _verdict(self) -> str:
        counts = Counter(finding.severity for finding in self._listed())
        parts = [f"{counts[s]} {s}{'s' if counts[s] > 1 else ''}" for s in SEVERITIES if counts[s]]
        verdict = ", ".join((["no problems found"] if self.ok else []) + parts)
        return f"{verdict} ({self._scope()})" if self._scope() else verdict

    def _listed(self) -> list[Finding]:
        """The findings that no table shows."""
        return self.findings

    def _facts(self) -> dict[str, Any]:
        """More keys for the JSON."""
        return {}

    def _tables(self) -> list[Table]:
        return []

    def _plots(self) -> list[Plot]:
        return []

    def _grids(self) -> list[Grid]:
        return []

    def _scope(self) -> str:
        """What was examined, for the last line: "120 steps"."""
        return ""
