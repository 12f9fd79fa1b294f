"""`gradwright inspect`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="say what is inside a shipped file, and what loading it needs")
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from .._ship.inspect import describe_file

    for line in describe_file(options.file):
        try:
            print(line, flush=True)
        except BrokenPipeError:
            # The reader has seen enough, as `head` does. The checks go on, for the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
