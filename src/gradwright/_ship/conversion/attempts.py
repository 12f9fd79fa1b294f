"""The one loop of shipping: convert the model in one way, verify the result, and if either fails try the next way."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._backends.native.libraries.build import BuildFailed
from ..._findings.errors import GradwrightError, Mismatch, Unsupported
from ..._findings.finding import Finding
from ..._formats.loaded.layout import Layout
from ..._formats.table import Unstorable
from ..._report.progress import report
from ..shipment import Shipment, ShippedFunction, Verification
from ..verify.oracle import Oracle

_LOG = logging.getLogger("gradwright")


@dataclass
class Candidate:
    """A converted model that has yet to be verified."""

    # A script module, an exported program, or an ONNX model.
    result: Any
    method: str
    functions: tuple[ShippedFunction, ...]
    assumptions: Sequence[str]
    oracle: Oracle
    # From the reason why it can't be saved or loaded, to what the user is told.
    explain_unstorable: Callable[[str], Finding]
    signature: str = ""
    # For a format whose models don't carry their own.
    layout: Layout | None = None
    # The paths of the user's own libraries, whose operators it calls.
    libraries: Sequence[str] = ()
    # What is verified in place of a file that no stock engine can run.
    in_pieces: Callable[..., Any] | None = None
    notes: Sequence[str] = ()

    def shipment(self, path: Path, verified: Verification) -> Shipment:
        assumptions, notes = tuple(self.assumptions), tuple(self.notes)
        return Shipment(path, self.method, self.functions, assumptions, verified, self.signature, notes)


class Attempts:
    """The ways that have been tried for one model. `verify` raises if a candidate differs from eager."""

    def __init__(self, verify: Callable[[Candidate], Shipment]) -> None:
        self._verify = verify
        # Each way that failed, with its reason.
        self.failures: list[tuple[str, GradwrightError]] = []
        self._success: tuple[Candidate, Shipment] | None = None

    def succeeds(self, way: str, convert: Callable[[], Candidate], *, needs_compiler: bool = False) -> bool:
        """Tries one way. A failed build ends all attempts, unless only this way `needs_compiler`."""
        report(f"Converting ({way})")
        try:
            candidate = convert()
            try:
                self._success = candidate, self._verify(candidate)
            except Unstorable as error:
                raise Unsupported(candidate.explain_unstorable(error.findings[0].message)) from error
        except (Unsupported, Mismatch, BuildFailed) as error:
            if isinstance(error, BuildFailed) and not needs_compiler:
                raise
            _LOG.info("Converting (%s) failed: %s", way, error)
            self.failures.append((way, error))
        return self._success is not None

    @property
    def has_mismatch(self) -> bool:
        return any(isinstance(error, Mismatch) for _, error in self.failures)

    def outcome(self) -> tuple[Candidate, Shipment]:
        """The way that succeeded. If none did, this raises the last reason that isn't about the compiler."""
        if self._success is not None:
            return self._success
        raise next(error for _, error in reversed(self.failures) if not isinstance(error, BuildFailed))
