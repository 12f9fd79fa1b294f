"""`gradwright check`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from .._report.files import check_destination, write_text
from .._report.terminal import show
from .progress import progress
from .target import add_target, build

_RETURNS = "(function, args) or (model, inputs)"


def add_to(commands: Any) -> None:
    parser = commands.add_parser("check", help="prove a Function's backward right, or say what is wrong")
    add_target(parser, _RETURNS)
    parser.add_argument("--json", type=Path, metavar="P", help="write the report to this file as JSON")
    parser.add_argument("--html", type=Path, metavar="P", help="write the report to this file as one web page")
    parser.add_argument("--surrogate", action="store_true", help="backward differs from the derivative on purpose")
    parser.add_argument(
        "--surrogate-for", action="append", default=[], metavar="NAME", help="the same, for this input or Function only"
    )
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="make such findings notes")
    parser.add_argument("--order", type=int, default=1, metavar="N", help="the highest derivative that must be right")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    # Absolute, since the user's file may change the working folder.
    json, html = (path and path.absolute() for path in (options.json, options.html))
    for path in filter(None, (json, html)):
        check_destination(path)
    from .._check.check import check

    function, args = build(options.target, _RETURNS)
    surrogate = options.surrogate or options.surrogate_for
    report = check(function, args, surrogate=surrogate, order=options.order, ignore=options.ignore)
    with progress():
        report.compatibility()
    show(str(report), sys.stdout)
    if json:
        write_text(json, report.to_json() + "\n")
    if html:
        write_text(html, report.to_html())
    return int(not report.ok)
