"""Keeps the recordings of one compiled model to a few seconds, plus a share of the time that it has run."""

import contextlib
import time
from collections.abc import Iterator

FREE_SECONDS, SHARE = 15.0, 0.25


class Budget:
    def __init__(self) -> None:
        self.start, self.spent = time.monotonic(), 0.0

    def has_room(self) -> bool:
        return self.spent < FREE_SECONDS + SHARE * (time.monotonic() - self.start - self.spent)

    @contextlib.contextmanager
    def charged(self, factor: int = 1) -> Iterator[None]:
        """With a `factor` of -1 inside another such block, the time is given back."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.spent += factor * (time.monotonic() - start)
