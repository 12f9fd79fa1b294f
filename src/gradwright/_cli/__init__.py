"""The `gradwright` command. It imports torch only for a subcommand that needs it."""

import argparse
import sys
from collections.abc import Sequence

from .._findings import codes
from .._findings.errors import GradwrightError
from .._report.terminal import show
from .._support import changes_explained
from .._version import __version__
from . import cache, check, doctor, explain, inspect, ship


def _parser() -> argparse.ArgumentParser:
    description = "Check, debug and ship hand-written gradients in PyTorch."
    parser = argparse.ArgumentParser(prog="gradwright", description=description)
    parser.add_argument("--version", action="version", version=f"gradwright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (ship, inspect, check, doctor, explain, cache):
        command.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 for findings, a refusal or a failure, and 2 for wrong usage."""
    options = _parser().parse_args(arguments)
    try:
        with changes_explained():
            return int(options.run(options) or 0)
    except GradwrightError as error:
        show(str(error), sys.stderr)
        return 2 if error.findings[0].kind == codes.USAGE.kind else 1
    except KeyboardInterrupt:
        return 130
