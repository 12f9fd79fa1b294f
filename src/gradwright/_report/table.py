"""A table in a report."""

import textwrap
from dataclasses import dataclass

_WIDTH = 110


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [f"{self.title}:"]
        for *cells, last in self.rows:
            start = "".join(f"  {cell.ljust(width)}" for cell, width in zip(cells, widths, strict=False)) + "  "
            parts = textwrap.wrap(last, max(_WIDTH - len(start), 40), break_long_words=False) or [""]
            lines += [(start + parts[0]).rstrip(), *(" " * len(start) + part for part in parts[1:])]
        return "\n".join(lines)
