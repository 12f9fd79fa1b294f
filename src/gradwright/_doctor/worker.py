"""The watch inside a process that a watched script has started."""

import contextlib
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from . import script
from .attendant import Attendant
from .ledger import Ledger, Stop
from .settings import Settings
from .tracebacks import clean


def _hand_over(ledger: Ledger, folder: str, *, is_final: bool) -> None:
    """At each finding too, since a launcher kills the other workers when one fails."""
    # The folder is gone if the first process has ended.
    with contextlib.suppress(OSError):
        scratch = Path(folder, f"{os.getpid()}.part")
        scratch.write_bytes(pickle.dumps(ledger.summary(is_final=is_final)))
        scratch.replace(scratch.with_suffix(".report"))


def run_watched(work: Callable[[], None], settings: Settings, folder: str, *, quiet: bool = False) -> None:
    """It ends as `work` does, whatever is found. The first process answers for the findings."""
    ledger = Ledger("worker", settings, quiet=quiet)
    ledger.on_change = lambda: _hand_over(ledger, folder, is_final=False)
    attendant, interrupted = Attendant(ledger, settings, folder), False
    try:
        with attendant.attending():
            work()
    except Stop:
        raise SystemExit(1) from None
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        # `mp.spawn` passes the exception to the parent, and exits.
        attendant.crashed(error.__context__ if isinstance(error, SystemExit) else error)
        clean(error)
        raise
    finally:
        attendant.finish(in_haste=interrupted)
        if not attendant.is_forked:
            _hand_over(ledger, folder, is_final=True)


def main() -> int:
    """In the place of `python script.py` or `python -m module`. `Workers` has put its own two arguments first."""
    settings, folder, quiet = json.loads(sys.argv[2])
    is_module = sys.argv[3] == "-m"
    target, *arguments = sys.argv[3 + is_module :]
    try:
        run_watched(
            lambda: script.execute(target, arguments, is_module=is_module), Settings(*settings), folder, quiet=quiet
        )
    except BaseException as error:
        return script.status_of(error)
    return 0
