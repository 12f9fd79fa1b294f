"""Finds out whether this torch still has the private APIs that the other modules here use.

This module must load with any torch, and before torch does. A name that only some releases have is read with `getattr`.
"""

import ast
import functools
import importlib.util
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

# The oldest and the newest release that the tests run on.
OLDEST, NEWEST = (2, 10), (2, 14)
_FOLDER = os.path.dirname(__file__)


def torch_version() -> str:
    import torch

    return str(torch.__version__)


def torch_release() -> tuple[int, ...]:
    """Such as (2, 13), also for a nightly build or a patch release."""
    return tuple(map(int, re.findall(r"\d+", torch_version())[:2]))


def is_tested_torch() -> bool:
    return OLDEST <= torch_release() <= NEWEST


def _dotted_names(source: str) -> Iterator[list[str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            parts: list[str] = []
            while isinstance(node, ast.Attribute):
                parts.insert(0, node.attr)
                node = node.value
            if isinstance(node, ast.Name):
                yield [node.id, *parts]


def _is_submodule(owner: types.ModuleType, name: str) -> bool:
    return hasattr(owner, "__path__") and importlib.util.find_spec(f"{owner.__name__}.{name}") is not None


def _missing(root: object, names: list[str]) -> str | None:
    """Follows `names` through torch's modules and classes. It stops at a module that isn't loaded yet."""
    owner = root
    for name in names:
        if isinstance(owner, types.ModuleType):
            title = owner.__name__
        elif isinstance(owner, type):
            title = f"{owner.__module__}.{owner.__qualname__}"
        else:
            return None
        if title.partition(".")[0] != "torch" or title == "torch.ops":
            return None
        if isinstance(owner, types.ModuleType) and name not in vars(owner) and _is_submodule(owner, name):
            return None
        if not hasattr(owner, name):
            return f"{title}.{name}"
        owner = getattr(owner, name)
    return None


@functools.cache
def _missing_from(module: types.ModuleType) -> str | None:
    try:
        source = Path(str(module.__file__)).read_text("utf-8")
    except (OSError, ValueError):  # It was installed without its sources.
        return None
    found = (_missing(vars(module).get(root), names) for root, *names in _dotted_names(source))
    return next(filter(None, found), None)


def missing_name() -> str | None:
    """A name of torch's that is gone, among those which the loaded modules of this folder spell out."""
    ours = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
    return next(filter(None, map(_missing_from, ours)), None)


def is_from_a_change(error: BaseException) -> bool:
    """Whether `error` is what one of these modules gets from an API that has moved, or takes other arguments.

    With a tested torch that holds only while they are imported. Later, the user's own objects are the likelier cause.
    """
    if not isinstance(error, AttributeError | ImportError | KeyError | TypeError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while frames and str(frames[-1].f_globals.get("__name__")).partition(".")[0] in ("torch", "importlib"):
        frames.pop()
    if not frames or os.path.dirname(frames[-1].f_code.co_filename) != _FOLDER or "torch" not in sys.modules:
        return False
    # The last one passes on the user's own call of `apply`.
    name = frames[-1].f_code.co_name
    return name == "<module>" or (not is_tested_torch() and name != "__call__")
