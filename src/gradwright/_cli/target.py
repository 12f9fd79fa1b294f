"""Finds and calls the function that a TARGET names."""

import argparse
import importlib
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from .._findings import codes
from .._findings.errors import GradwrightError, summary
from .._findings.finding import blame

# The module's name for a file that `import` couldn't find by its own.
STAND_IN = "gradwright_target"


def add_target(parser: argparse.ArgumentParser, returns: str) -> None:
    parser.add_argument(
        "target", metavar="TARGET", help=f"file.py:name or package.module:name; name() returns {returns}"
    )


def _usage(message: str, returns: str) -> GradwrightError:
    advice = f"Give file.py:name or package.module:name, where name() returns {returns}."
    return GradwrightError(codes.USAGE(message, help=advice))


def _import(place: str, returns: str) -> Any:
    """Imports as `python file.py` or `python -m module` would find things."""
    if not place.lower().endswith(".py"):
        if place.startswith("."):
            raise _usage(f"there is no module {place}", returns)
        sys.path.insert(0, "")
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if f"{place}.".startswith(f"{error.name}."):
                raise _usage(f"there is no module {place}", returns) from None
            raise
    path = Path(place).absolute()
    if not os.path.isfile(path):
        raise _usage(f"there is no file {place}", returns)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else STAND_IN
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _advice(error: BaseException, place: str, name: str) -> str:
    if isinstance(error, SystemExit):
        return 'Put what the file does as a program under `if __name__ == "__main__":`.'
    if isinstance(error, ImportError) and place.endswith(".py") and Path(place).with_name("__init__.py").exists():
        return f"Make it run first. If it imports from its own package, give it as package.module:{name}."
    return "Make it run first."


def build(target: str, returns: str, *, takes_options: bool = False) -> tuple[Any, ...]:
    """The pair that the target's function returns, which a dict of options may follow. `returns` is for errors."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise _usage(f"{target} doesn't name a function", returns)
    # The user's file may parse its own command line when it is imported.
    arguments, sys.argv = sys.argv, [place]
    try:
        builder = getattr(_import(place, returns), name, None)
        if not callable(builder):
            raise _usage(f"{place} has no function {name}", returns)
        if isinstance(builder, type) and not issubclass(builder, tuple | list):
            raise _usage(f"{name} is a class", returns)
        built = builder()
    except GradwrightError:
        raise
    except (Exception, SystemExit) as error:
        raise GradwrightError(
            codes.EAGER_FAILS(f"{target} raised {summary(error)}", blame(error), help=_advice(error, place, name))
        ) from error
    finally:
        sys.argv = arguments
    if not isinstance(built, tuple | list):
        raise _usage(f"{target} returned a {type(built).__name__}", returns)
    if len(built) != 2 and not (takes_options and len(built) == 3 and isinstance(built[2], dict)):
        raise _usage(f"{target} returned a {type(built).__name__} of length {len(built)}, not a pair", returns)
    return tuple(built)
