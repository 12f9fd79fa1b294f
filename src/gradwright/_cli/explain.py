"""`gradwright explain`."""

import argparse
import sys
from typing import Any

from .._findings.explain import explanation
from .._report.terminal import show


def add_to(commands: Any) -> None:
    parser = commands.add_parser("explain", help="explain the code of a finding, with a wrong and a right example")
    parser.add_argument("code", metavar="CODE", help="such as GW201")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    show(str(explanation(options.code)), sys.stdout)
