"""`gw.watch`: the doctor inside a script, a test or a notebook."""

import contextlib
import sys
from collections.abc import Iterator

from .._report.report import Report
from .evidence.sites import UserCode
from .ledger import Ledger
from .session import Session, current_ledger
from .tracebacks import clean


def watch(*, deep: bool = False) -> contextlib.AbstractContextManager[Report]:
    """Watch the training inside a `with` block, and name the line that causes any trouble.

    Findings go to standard error as they come. The report is complete when the block ends, and torch is then as it
    was. `deep=True` follows every operation of every step, which is slower. Inside another watch, or under
    `gradwright doctor`, the block gets the report of that one.
    """
    package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
    return _watching(package, deep)


@contextlib.contextmanager
def _watching(package: str, deep: bool) -> Iterator[Report]:
    outer = current_ledger()
    if outer is not None:
        yield outer.report
        return
    ledger = Ledger("training")
    session = Session(ledger, UserCode([package]), 1 if deep else None)
    session.start()
    try:
        yield ledger.report
    except BaseException as error:
        session.crashed(error)
        clean(error)
        raise
    finally:
        session.finish()
        ledger.publish()
