"""A picture of rows against columns, in which each cell is in one of a few states."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    title: str
    columns: tuple[str, ...]
    # Each has a place, a text, and the state of each cell: "good", "idle", "bad", or "" for an empty one.
    rows: tuple[tuple[str, str, tuple[str, ...]], ...]
    # What each state means.
    legend: Mapping[str, str]
    notes: tuple[str, ...] = ()
