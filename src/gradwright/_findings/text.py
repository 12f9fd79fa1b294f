"""Indented text for the code that we generate, and the user's text made safe to put in it or to print."""

import contextlib
import re
from collections.abc import Iterator

# Control characters but tab and newline, and those that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Lines:
    def __init__(self, indent: str) -> None:
        self._indent, self._depth = indent, 0
        self.lines: list[str] = []

    def add(self, *lines: str) -> None:
        self.lines += [self._indent * self._depth + line if line else "" for line in lines]

    @contextlib.contextmanager
    def nested(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.add(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.add(closing)

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"


def neutral(text: str) -> str:
    """`text` with each character that a terminal would obey spelled as an escape."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """`text` on one line, with nothing that could end a comment or continue it onto the next."""
    return "".join(c if c.isprintable() else "?" for c in text).rstrip("\\ ")


def in_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} bytes"
