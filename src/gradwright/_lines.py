"""Indented text, for the code that we generate."""

import contextlib
from collections.abc import Iterator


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


def printable(text: str) -> str:
    """`text` on one line, with nothing that could end a comment or continue it onto the next."""
    return "".join(c if c.isprintable() else "?" for c in text).rstrip("\\ ")
