"""Shows on standard error what a slow command is doing."""

import contextlib
import sys
from collections.abc import Iterator

from .._report.progress import listening


@contextlib.contextmanager
def progress() -> Iterator[None]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        with listening(lambda message: print(f"{message}...", file=sys.stderr, flush=True)):
            yield
        return
    with console.status("") as status, listening(lambda message: status.update(Text(message))):
        yield
