"""`gradwright ship`."""

import argparse
from typing import Any

from .._findings import codes
from .._findings.errors import GradwrightError, Mismatch
from .progress import progress
from .target import STAND_IN, add_target, build

_RETURNS = "(model, inputs)"
_OPTIONS = ("kwargs", "backend", "order", "vjp", "state", "dynamic_shapes", "replace", "inline")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("ship", help="write a model to a file, and verify the file in a fresh process")
    add_target(parser, _RETURNS)
    parser.add_argument("out", metavar="OUT", help="the file to write, ending in .pt, .pt2 or .onnx")
    parser.add_argument("--backend", metavar="B", help="auto (the default), portable, native or python")
    parser.add_argument(
        "--order", type=int, metavar="N", help="the highest derivative to verify, or 0 for inference (default: 1)"
    )
    parser.add_argument(
        "--vjp", action="store_true", default=None, help="also take cotangents and return gradients; not for .pt"
    )
    parser.add_argument(
        "--state",
        action="append",
        metavar="NAME",
        help="a tensor that the model keeps, as an input and an output; not for .pt",
    )
    parser.add_argument(
        "--inline", action="store_true", default=None, help="write no named nodes, as OpenVINO needs; only for .onnx"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    from .._ship.conversion.arguments import check_options
    from .._ship.files import target_path
    from .._ship.ship import ship

    flags = {name: value for name in _OPTIONS if (value := getattr(options, name, None)) is not None}
    target_path(options.out)
    check_options(flags.get("backend", "auto"), flags.get("order", 1), flags.get("vjp"), flags.get("state"))
    model, inputs, *more = build(options.target, _RETURNS, takes_options=True)
    settings = {**(more[0] if more else {}), **flags}
    for name in settings.keys() - _OPTIONS:
        advice = f"Its options are those of gw.ship: {', '.join(_OPTIONS)}."
        raise GradwrightError(codes.USAGE(f"{options.target} returned the unknown option {name!r}", help=advice))
    try:
        with progress():
            shipment = ship(model, inputs, options.out, **settings)
    except Mismatch as error:
        if f"No module named {STAND_IN!r}" not in error.findings[0].message:
            raise
        message = f"the python back end imports the Function's file by its name, and can't for {options.target}"
        advice = "Rename the file to a Python name that no other module has, such as my_model.py."
        raise GradwrightError(codes.USAGE(message, help=advice)) from None
    print(shipment)
