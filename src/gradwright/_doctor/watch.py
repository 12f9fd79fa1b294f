"""`gw.watch`: the doctor inside a script, a test or a notebook."""

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator

from .._findings.ignoring import Ignored
from .._report.report import Report
from .._support import changes_explained, require_torch
from .attendant import Attendant, current_ledger
from .ledger import Ledger
from .settings import Settings
from .tracebacks import clean


def watch(
    *, deep: bool = False, check: bool = False, ignore: str | Iterable[str] = ()
) -> contextlib.AbstractContextManager[Report]:
    """Watch the training inside a `with` block, and name the line that causes any trouble.

    Findings go to standard error as they come. The report is complete when the block ends, and torch is then as it
    was. Inside another watch, or under `gradwright doctor`, the block gets the report and the options of that one.

    Args:
        deep: Follows every operation of every step, which is slower.
        check: Runs `gw.check` on each Function that the block has called, with its real arguments, when the block ends.
        ignore: Codes whose findings become notes.
    """
    package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    return _watching(Settings(1 if deep else None, check, tuple(Ignored(ignore).codes), packages=(package,)))


@contextlib.contextmanager
def _watching(settings: Settings) -> Iterator[Report]:
    outer = current_ledger()
    if outer is not None:
        yield outer.report
        return
    # A torch that we can't watch raises here, and not as a finding when the block is over.
    with changes_explained():
        importlib.import_module(f"{__package__}.session")
    require_torch("doctor")
    attendant, interrupted = Attendant(Ledger("training", settings), settings), False
    try:
        with attendant.attending():
            yield attendant.ledger.report
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        attendant.crashed(error)
        clean(error)
        raise
    finally:
        attendant.finish(in_haste=interrupted)
