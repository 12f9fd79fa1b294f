"""A loop that converges on the example may never do so on values that we made up."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

# They get this many seconds, or this many times as long as the example took.
MIN_PATIENCE, SLOWDOWN = 2.0, 20


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    if seconds is None or sys.getprofile() is not None:
        yield
        return
    end = time.monotonic() + seconds

    def check(*event: Any) -> None:
        if time.monotonic() > end:
            raise TooSlow

    # Unlike a signal, this works in any thread and leaves the user's handlers alone.
    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(None)
