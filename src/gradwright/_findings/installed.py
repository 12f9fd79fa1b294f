"""Tells the files of installed packages from the user's own."""

import contextlib
import functools
import glob
import os
import sys


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> frozenset[str]:
    """The files and folders that an installer has put into `folder`, as `pip install --target` does."""
    names: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with contextlib.suppress(OSError), open(record, encoding="utf-8", errors="replace") as lines:
            names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names)


def is_installed(file: str) -> bool:
    if {"site-packages", "dist-packages"}.intersection(file.split(os.sep)):
        return True
    folders = [os.path.join(entry, "") for entry in sys.path if isinstance(entry, str) and entry]
    inside = ((folder, file.removeprefix(folder)) for folder in folders if file.startswith(folder))
    return any(rest.partition(os.sep)[0] in _installed_in(folder) for folder, rest in inside)
