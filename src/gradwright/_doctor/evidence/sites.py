"""Which frames are the user's, and the places in their code."""

import itertools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TypeAlias

from ..._findings.finding import Location
from ..._findings.installed import is_installed
from ..._findings.sources import PACKAGE_FOLDER, lines_of

_OUTER_FOLDERS = (PACKAGE_FOLDER, sysconfig.get_path("scripts") + os.sep)
_LIBRARY_FOLDERS = (*_OUTER_FOLDERS, sysconfig.get_path("stdlib") + os.sep)
_MOST_CODES = 20_000


@dataclass(eq=False, slots=True)
class Site:
    """One expression of the user's code. There is one object for each."""

    code: CodeType
    offset: int
    line: int
    # None until it has made a graph node. False while it has only done so between a backward and the next forward.
    in_forward: bool | None = None
    writes: int = 0

    def at(self, note: str = "") -> Location:
        return Location(self.code.co_filename, self.line, note)

    @property
    def span(self) -> tuple[int | None, ...] | None:
        """The first and last line of its expression, and its first and last column. Python 3.10 doesn't know."""
        positions: Iterable[tuple[int | None, ...]] = getattr(self.code, "co_positions", tuple)()
        return next(itertools.islice(positions, max(self.offset, 0) // 2, None), None)


# The user's frames, the innermost first.
Stack: TypeAlias = tuple[Site, ...]


def place(stack: Stack, note: str = "") -> Location | None:
    return stack[0].at(note) if stack else None


def places(cause: Location | None, *related: Location | None) -> tuple[Location, ...]:
    """The related places that are known. One without a note is dropped if it repeats the cause."""
    known = [p for p in related if p and (p.note or not cause or (p.file, p.line) != (cause.file, cause.line))]
    return tuple(dict.fromkeys(known))


def parting(one: Stack, other: Stack) -> Stack:
    """`one` from the outermost frame in which it is on another line than `other`."""
    if not one or not other or one[-1].code is not other[-1].code:
        # Outside a deep step only the innermost frame is known.
        return one
    for depth, (a, b) in enumerate(zip(reversed(one), reversed(other), strict=False)):
        if a.code is not b.code or a.line != b.line:
            return one[len(one) - 1 - depth :]
    return one


class UserCode:
    """All code is the user's, apart from Python's own and installed packages. `packages` count as theirs anyway."""

    def __init__(self, packages: Iterable[str] = ()) -> None:
        self._packages = set(packages) - {"", "gradwright", "torch"}
        # By id, since hashing a code object reads all of it. A library's code has no table.
        self._tables: dict[int, tuple[CodeType, dict[object, Site] | None]] = {}
        # By file name.
        self.files: dict[str, None] = {}

    def owns_file(self, file: str, module: str) -> bool:
        package = module.partition(".")[0]
        if package in self._packages and not file.startswith(_OUTER_FOLDERS):
            return True
        if file.startswith("<"):
            return module == "__main__"
        return not (package == "torch" or file.startswith(_LIBRARY_FOLDERS) or is_installed(file))

    def _table(self, frame: FrameType) -> dict[object, Site] | None:
        code = frame.f_code
        entry = self._tables.get(id(code))
        if entry is None:
            module = frame.f_globals.get("__name__")
            owned = self.owns_file(code.co_filename, module if isinstance(module, str) else "")
            if owned:
                self.files[code.co_filename] = None
                # Read now, since the user may edit the file during a long run.
                lines_of(code, frame.f_globals)
            if len(self._tables) > _MOST_CODES:
                self._tables.clear()
            entry = self._tables[id(code)] = (code, {} if owned else None)
        return entry[1]

    def owns(self, frame: FrameType) -> bool:
        return self._table(frame) is not None

    def site_of(self, frame: FrameType) -> Site | None:
        table = self._table(frame)
        if table is None:
            return None
        site = table.get(frame.f_lasti)
        if site is None:
            # Once Python has specialised a call, another of its instructions makes it.
            site = Site(frame.f_code, frame.f_lasti, frame.f_lineno or frame.f_code.co_firstlineno)
            site = table[frame.f_lasti] = table.setdefault(site.span or site.offset, site)
        return site

    def frames(self, frame: FrameType | None = None) -> Iterator[FrameType]:
        return filter(self.owns, all_frames(frame or sys._getframe(1)))

    def innermost(self, frame: FrameType | None) -> Site | None:
        while frame is not None:
            site = self.site_of(frame)
            if site is not None:
                return site
            frame = frame.f_back
        return None

    def stack(self, frame: FrameType | None = None) -> Stack:
        found, tables, frame = [], self._tables, frame or sys._getframe(1)
        while frame is not None:
            # Most frames are a library's, and this runs for every node of a deep step.
            entry = tables.get(id(frame.f_code))
            if (entry is None or entry[1] is not None) and (site := self.site_of(frame)):
                found.append(site)
            frame = frame.f_back
        return tuple(found)


def all_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def raised_in(error: BaseException) -> list[tuple[FrameType, Site]]:
    """The frames that an exception has left, the innermost first, each with the place where it was then."""
    found = []
    entry = error.__traceback__
    while entry is not None:
        found.append((entry.tb_frame, Site(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)))
        entry = entry.tb_next
    return found[::-1]
