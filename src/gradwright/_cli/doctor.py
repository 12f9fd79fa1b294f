"""`gradwright doctor`."""

import argparse
from pathlib import Path
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="run a training script, and name the line that causes trouble")
    parser.add_argument("--json", type=Path, metavar="P", help="write the report to this file as JSON")
    parser.add_argument("--html", type=Path, metavar="P", help="write the report to this file as one web page")
    parser.add_argument("--stop", action="store_true", help="end the run at the first error")
    parser.add_argument("--check", action="store_true", help="at the end, check each Function that the script called")
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="make such findings notes")
    parser.add_argument("--deep", action="store_true", help="follow every operation in every step (slower)")
    parser.add_argument("--deep-from", type=int, metavar="STEP", help="follow every operation from this step on")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as in python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from .._doctor.runner import run_command

    return run_command(options)
