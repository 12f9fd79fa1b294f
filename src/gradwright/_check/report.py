"""What `check` returns."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from torch import Tensor

from .._contract import codes
from .._findings.finding import Finding
from .._findings.text import in_bytes
from .._report.plot import Plot
from .._report.report import Report, by_severity
from .._report.table import Table
from . import compatibility, curves, higher_order, zeros
from .comparison import TOLERANCE
from .isolation import isolated
from .subject import Subject, in_best_precision
from .watched import Held

NOT_CHECKED = "the gradient was not checked"


class CheckReport(Report):
    """The report of `check`. It keeps copies of the arguments, for the table and plot that are made on demand."""

    def __init__(
        self,
        findings: list[Finding],
        name: str,
        held: list[Held],
        scope: str,
        runs: Subject | None,
        reached: Iterable[Tensor] = (),
    ) -> None:
        super().__init__(by_severity(findings), subject=name)
        self._held, self._checked, self._runs = held, scope, runs
        # A new state would not find those that forward was only seen to use.
        self._reached = [weakref.ref(tensor) for tensor in reached]
        self._rows: list[compatibility.Row] | None = None

    @contextlib.contextmanager
    def _again(self, subject: Subject) -> Iterator[Subject]:
        with isolated(subject.function, subject.args) as state:
            state.adopt([tensor for reference in self._reached if (tensor := reference()) is not None])
            subject.state = state
            yield subject

    def compatibility(self) -> list[Finding]:
        """Try the Function with double backward, torch.func, autocast, torch.compile and our back ends.

        That takes seconds. The notes that it returns become part of this report, as a table.
        """
        if self._rows is None and self._runs is not None:
            with self._again(self._runs) as example:
                subject = zeros.most_telling(example)
                second = higher_order.obstacle(in_best_precision(subject), self._held, 2, TOLERANCE, quick=True)
                self._rows = list(compatibility.rows(subject, second))
            for row in self._rows:
                message = f"{row.feature}: {row.works}" + (f" ({row.reason})" if row.reason else "")
                self.findings.append(codes.COMPATIBILITY(message, row.cause, help=row.change))
        return [finding for finding in self.findings if finding.code == codes.COMPATIBILITY.number]

    def _listed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.code != codes.COMPATIBILITY.number]

    def _facts(self) -> dict[str, Any]:
        kept = [{key: asdict(held)[key] for key in ("name", "role", "bytes", "verdict")} for held in self._held]
        rows = [{"feature": row.feature, "works": row.works} for row in self._rows or ()]
        return {"checked": self._checked, "kept": kept, "compatibility": rows}

    def _where_it_works(self) -> list[Table]:
        rows = tuple(
            (row.feature, row.works, f"{row.reason.rstrip('.')}. {row.change}" if row.reason else "")
            for row in self._rows or ()
        )
        return [Table("Where it works", ("With", "Works", "Why not, and what to change"), rows)] if rows else []

    def _tables(self) -> list[Table]:
        rows = tuple((held.name, held.role, in_bytes(held.bytes), held.verdict) for held in self._held)
        kept = [Table("Kept for backward", ("Tensor", "What it is", "Size", "Verdict"), rows)] if rows else []
        return [*kept, *self._where_it_works()]

    def _plots(self) -> list[Plot]:
        if self._runs is None:
            return []
        with self._again(self._runs) as subject:
            return curves.plots(in_best_precision(subject))

    def _scope(self) -> str:
        return self._checked
