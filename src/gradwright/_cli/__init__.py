"""The `gradwright` command. It imports torch only for a subcommand that needs it."""

import argparse
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from .._findings import codes
from .._findings.errors import GradwrightError, summary
from .._findings.finding import blame
from .._progress import listening
from .._version import __version__
from . import doctor

_TARGET_HELP = "Give file.py:name or package.module:name, where name() returns (model, inputs)."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwright", description="Ship PyTorch models with their custom gradients.")
    parser.add_argument("--version", action="version", version=f"gradwright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    ship = commands.add_parser("ship", help="write a model to a file, and verify the file in a fresh process")
    ship.add_argument(
        "target", metavar="TARGET", help="file.py:name or package.module:name; name() returns (model, inputs)"
    )
    ship.add_argument("out", metavar="OUT", help="the file to write, ending in .pt")
    ship.add_argument("--backend", default="auto", metavar="B", help="auto (the default), portable or native")
    ship.add_argument("--order", type=int, default=1, metavar="N", help="the highest derivative to verify (default: 1)")
    ship.add_argument("--vjp", action="store_true", help="for formats without autograd; not for .pt")
    ship.set_defaults(run=_ship)
    inspect = commands.add_parser("inspect", help="say what is inside a shipped file, and what loading it needs")
    inspect.add_argument("file", metavar="FILE", type=Path)
    inspect.set_defaults(run=_inspect)
    doctor.add_to(commands)
    return parser


def _usage(message: str) -> GradwrightError:
    return GradwrightError(codes.USAGE(message, help=_TARGET_HELP))


def _import(place: str) -> Any:
    """Imports as `python file.py` or `python -m module` would find things."""
    if not place.lower().endswith(".py"):
        sys.path.insert(0, "")
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if f"{place}.".startswith(f"{error.name}."):
                raise _usage(f"there is no module {place}") from None
            raise
    path = Path(place).absolute()
    if not path.is_file():
        raise _usage(f"there is no file {place}")
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "gradwright_target"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(target: str) -> tuple[Any, Any]:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise _usage(f"{target} doesn't name a function")
    # The user's file may parse its own command line when it is imported.
    arguments, sys.argv = sys.argv, [place]
    try:
        builder = getattr(_import(place), name, None)
        if not callable(builder):
            raise _usage(f"{place} has no function {name}")
        built = builder()
    except GradwrightError:
        raise
    except Exception as error:
        raise GradwrightError(
            codes.EAGER_FAILS(f"{target} raised {summary(error)}", blame(error), help="Make it run first.")
        ) from error
    finally:
        sys.argv = arguments
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise _usage(f"{target} returned a {type(built).__name__}")
    return built[0], built[1]


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    if not console.is_terminal:
        with listening(lambda message: print(f"{message}...", file=sys.stderr, flush=True)):
            yield
        return
    with console.status("") as status, listening(lambda message: status.update(Text(message))):
        yield


def _ship(options: argparse.Namespace) -> None:
    from .._files import target_path
    from .._ship import ship

    target_path(options.out)
    model, inputs = _build(options.target)
    with _progress():
        shipment = ship(model, inputs, options.out, backend=options.backend, order=options.order, vjp=options.vjp)
    print(shipment)


def _inspect(options: argparse.Namespace) -> None:
    from .._inspect import describe_file

    for line in describe_file(options.file):
        print(line)


def _show(error: GradwrightError) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text(str(error))
    for pattern, style in ((r"(?m)^error\[\w+\]", "bold red"), (r"(?m)\^+$", "red"), (r"(?m)^  (help:|-->)", "cyan")):
        text.highlight_regex(pattern, style)
    Console(stderr=True, soft_wrap=True).print(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 for a refusal or failure, and 2 for wrong usage."""
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except GradwrightError as error:
        _show(error)
        return 2 if error.findings[0].kind == codes.USAGE.kind else 1
    except KeyboardInterrupt:
        return 130
