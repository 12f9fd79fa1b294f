"""The watch over one process, from before torch is imported until the report is complete."""

import contextlib
import os
import sys
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from .evidence.sites import UserCode
from .ledger import Ledger
from .probes.patching import once_imported
from .settings import Settings
from .workers import Workers

if TYPE_CHECKING:
    from .session import Session


def current_ledger() -> Ledger | None:
    """That of the watch which is on in this process."""
    session = sys.modules.get(f"{__package__}.session")
    return None if session is None else session.current_ledger()


class Attendant:
    """It imports no torch, since a script may set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES first."""

    def __init__(self, ledger: Ledger, settings: Settings, folder: str | None = None) -> None:
        """In a worker, `folder` is where the first process collects the reports."""
        self.ledger, self._settings = ledger, settings
        self.user = UserCode(settings.packages)
        self.workers = Workers(settings, self.user, folder)
        self._session: Session | None = None
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def _start(self) -> None:
        if self.is_forked:
            return
        try:
            from .session import Session

            self._session = Session(self.ledger, self.user, self._settings)
            self._session.start()
        except Exception as error:
            self.ledger.fault(error)

    @contextlib.contextmanager
    def attending(self, *, scripts: bool = False) -> Iterator[None]:
        """With `scripts`, the Python scripts that are run as subprocesses are watched too. `finish` must follow."""
        with self.workers.installed(scripts=scripts), once_imported("torch", self._start):
            yield

    def crashed(self, error: BaseException | None) -> None:
        if self._session is not None:
            self._session.crashed(error)

    def finish(self, *, in_haste: bool = False, passed: set[Hashable] | None = None) -> None:
        """`in_haste` checks no Function and waits for no worker. `passed` has the calls that need no second check."""
        if self.is_forked:
            return
        session, self._session = self._session, None
        if session is not None:
            session.finish()
            if not in_haste:
                session.check(set() if passed is None else passed)
        for summary in self.workers.summaries(in_haste=in_haste):
            self.ledger.take_in(summary)
        self.ledger.publish()
