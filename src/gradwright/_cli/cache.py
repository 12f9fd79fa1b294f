"""`gradwright cache`."""

import argparse
from typing import Any

from .._findings.text import printable


def add_to(commands: Any) -> None:
    parser = commands.add_parser("cache", help="show the cache of built libraries, or clear it")
    parser.add_argument("--clear", action="store_true", help="delete every library in it")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from .._backends.native.libraries import cache

    if options.clear:
        cache.clear()
    entries = cache.entries()
    used = sum(status.st_size for _, status in entries)
    print(printable(f"{cache.folder()}: {len(entries)} libraries, {used / 1e6:.1f} of {cache.limit() / 1e6:.0f} MB"))
    for path, status in reversed(entries):
        print(printable(f"{status.st_size / 1e6:8.2f} MB  {path.name}"))
