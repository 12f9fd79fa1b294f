"""The user's line behind an exception."""

import contextlib

from .._findings.finding import Location, blame


def raised_at(error: BaseException) -> Location | None:
    """None where PyTorch raised between the user's methods. Our own `with` statements are no part of the Function."""
    line = blame(error)
    return None if line is None or line.file == contextlib.__file__ else line
