"""Findings and source positions."""

import inspect
import os
import traceback
from dataclasses import dataclass
from typing import Any

from .._pickles import as_call, as_fields
from .sources import def_line, doubt_at, line_at, lines_of
from .text import neutral, printable


@dataclass(frozen=True)
class Location:
    """A line of source, with an optional remark about it."""

    file: str
    line: int
    note: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_call("Location", self.file, self.line, self.note)

    @property
    def text(self) -> str:
        doubt = doubt_at(self.file, self.line)
        return "" if doubt and not doubt.quotable else line_at(self.file, self.line).strip()

    @property
    def doubt(self) -> str:
        """Why the source of this line is missing or can't be relied on, if so."""
        doubt = doubt_at(self.file, self.line)
        return doubt.reason if doubt else ""

    @property
    def brief(self) -> str:
        """Without the folder, which has no place in a shipped file."""
        return f"{printable(os.path.basename(self.file))}:{self.line}"

    @property
    def quoted(self) -> str:
        """For the message of a guard. Code without its source needs more guards, so this says why it had none."""
        quoted = f"{self.brief}: {neutral(self.text)}" if self.text else self.brief
        return f"{quoted}; {self.doubt}" if self.doubt else quoted


NOWHERE = Location("<unknown>", 0)


def defined_at(function: Any) -> Location:
    """The `def` line of a function or method."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    if code is None:
        return NOWHERE
    return Location(code.co_filename, def_line(code, lines_of(code, getattr(function, "__globals__", None))))


def method_at(model: Any, method: str = "forward") -> Location:
    """The `def` line of a model's method, or of the model itself if it is a function."""
    return defined_at(getattr(model, method, model))


def blame(error: BaseException) -> Location | None:
    """The innermost line of a traceback that is neither ours, nor torch's, nor the import system's."""
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, line in reversed(frames):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("gradwright", "torch", "importlib", "_frozen_importlib", "_frozen_importlib_external"):
            lines_of(frame.f_code, frame.f_globals)
            return Location(frame.f_code.co_filename, line)
    return None


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong: what, where, and the way out."""

    kind: str
    code: str
    severity: str
    message: str
    cause: Location | None = None
    related: tuple[Location, ...] = ()
    help: str = ""
    # Where in a training run the doctor saw it. The rank is None outside a distributed run.
    step: int | None = None
    rank: int | None = None

    __reduce__ = as_fields

    def __str__(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        lines = [f"{self.severity}[{self.code}]{rank}: {self.message}"]
        for place in filter(None, (self.cause, *self.related)):
            lines.append(f"  --> {place.file}:{place.line}" + (f": {place.note}" if place.note else ""))
            if place.text:
                lines.append(f"{place.line:>5} | {place.text}")
                if place is self.cause:
                    lines.append(f"      | {'^' * len(neutral(place.text))}")
            if place.doubt and place is self.cause:
                lines.append(f"      = {place.doubt}")
        if self.help:
            lines.append("  help: " + self.help.replace("\n", "\n        "))
        return neutral("\n".join(lines))
