"""What `check` and the doctor return."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from .._findings.finding import Finding
from .plot import Plot

FORMAT = 1


class Report:
    """Findings, with the root cause first."""

    def __init__(self, findings: Iterable[Finding] = (), *, subject: str = "") -> None:
        self.findings = list(findings)
        self._subject = subject

    @property
    def ok(self) -> bool:
        """Whether there is nothing worse than a note."""
        return all(finding.severity == "note" for finding in self.findings)

    def to_json(self) -> str:
        findings = [asdict(finding) for finding in self.findings]
        return json.dumps({"format": FORMAT, "subject": self._subject, **self._facts(), "findings": findings}, indent=2)

    def _facts(self) -> dict[str, Any]:
        """More keys for the JSON."""
        return {}

    def _plots(self) -> list[Plot]:
        return []

    def _scope(self) -> str:
        """What was examined, for the last line: "120 steps"."""
        return ""
