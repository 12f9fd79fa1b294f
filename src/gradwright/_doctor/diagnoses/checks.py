"""`--check`: when the run is over, `gw.check` on each distinct call of a Function that it made."""

import contextlib
import io
from collections.abc import Hashable
from dataclasses import replace

import torch

from ..._contract import codes as contract_codes
from ..._contract.recorder import Recorded, Recorder
from ..._findings.finding import Finding
from ..._findings.ignoring import as_note
from ..evidence.sites import place
from ..run import Run


def _has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Checks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.recorder = Recorder(lambda: place(run.user.stack()), self._is_no_real_call)

    def _is_no_real_call(self) -> bool:
        return self._run.ledger.is_expected() or self._run.in_other_tool(gradcheck=False)

    def run(self, passed: set[Hashable]) -> None:
        """`passed` has the keys of calls that need no check, and gets those that pass now."""
        for call in self.recorder.calls():
            try:
                if call.key not in passed and self._check(call):
                    passed.add(call.key)
            except Exception as error:
                self._run.ledger.fault(error)

    def _check(self, call: Recorded) -> bool:
        from ..._check.calls import check_call, not_checked
        from ..._check.declared import Declared
        from ..._check.report import NOT_CHECKED

        ledger = self._run.ledger
        if _has_other_ranks():
            checked = not_checked(call, "it may wait for other ranks, which would run it another number of times")
        else:
            # What the Function prints on each of its many runs is no output of the script's.
            with contextlib.redirect_stdout(io.StringIO()):
                checked = check_call(call, Declared(), 1)
        if checked.report._scope() != NOT_CHECKED:
            ledger.report._checked = list(dict.fromkeys([*ledger.report._checked, checked.report._subject]))
        for finding in checked.findings:
            ledger.add(self._weighed(finding, ran=checked.report._runs is not None), None)
        return checked.report.ok

    def _weighed(self, finding: Finding, *, ran: bool) -> Finding:
        from ..._check.gradient import ON_PURPOSE

        user, cause = self._run.user, finding.cause
        if finding.code == contract_codes.RAISES.number and not ran:
            # If it had failed in the run too, we would have seen that.
            return as_note(finding, "but only outside the run")
        if finding.code == contract_codes.UNDECIDED.number:
            return replace(finding, severity="note")
        if cause is not None and cause.file not in user.files and not user.owns_file(cause.file, ""):
            return as_note(finding, "in an installed package")
        # A watched run takes no `surrogate` option.
        comment = f"{ON_PURPOSE} a comment on the line: # gradwright: ignore[{finding.code}]"
        lines = (comment if line.startswith(ON_PURPOSE) else line for line in finding.help.split("\n"))
        return replace(finding, help="\n".join(lines))
