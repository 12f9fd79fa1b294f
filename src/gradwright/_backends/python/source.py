"""Finds a Function by its name, and tells whether its code is still the same."""

import ast
import hashlib
import importlib
import inspect
import sys
import textwrap
import types
from typing import Any

import torch

from ..._objects.functions import names_in, unwrap_op

_METHODS = ("forward", "setup_context", "backward", "vjp")


def named(module: str, name: str) -> Any:
    """Imports `module`. The result is None if that has no such Function."""
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    found = unwrap_op(found)
    return found if isinstance(found, type) and issubclass(found, torch.autograd.Function) else None


def is_importable(function: Any) -> bool:
    module = function.__module__
    return module != "__main__" and module in sys.modules and named(module, function.__qualname__) is function


def _text(function: types.FunctionType) -> str:
    """Its source, without comments, docstrings or layout."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):
        constants = [constant for constant in function.__code__.co_consts if isinstance(constant, int | float | str)]
        return repr((function.__code__.co_names, constants))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return repr(_outline(tree))


def _outline(node: Any) -> Any:
    """`ast.dump` and `ast.unparse` differ between versions of Python. Fields that were added later are empty."""
    if isinstance(node, ast.AST):
        fields = sorted((name, _outline(value)) for name, value in ast.iter_fields(node) if value not in (None, []))
        return type(node).__name__, fields
    return list(map(_outline, node)) if isinstance(node, list) else node


def fingerprint(function: Any) -> str:
    """Covers the Function's methods, and the functions and classes of its own package that those name."""
    package = function.__module__.partition(".")[0]
    pending: list[Any] = [getattr(function, name) for name in _METHODS]
    texts: dict[Any, str] = {}
    while pending:
        value = unwrap_op(pending.pop())
        value = value.__func__ if isinstance(value, staticmethod | classmethod | types.MethodType) else value
        # A decorator may have wrapped anything, a built-in too.
        value = inspect.unwrap(value) if isinstance(value, types.FunctionType) else value
        if not isinstance(value, type | types.FunctionType):
            continue
        if value in texts or str(value.__module__).partition(".")[0] != package:
            continue
        texts[value] = _text(value) if isinstance(value, types.FunctionType) else ""
        if isinstance(value, type):
            pending += [*vars(value).values(), *value.__bases__]
        else:
            names = set(names_in(value.__code__))
            found = [value.__globals__.get(name) for name in names]
            owners = [function, *(item for item in found if isinstance(item, types.ModuleType))]
            pending += [*found, *(inspect.getattr_static(owner, name, None) for owner in owners for name in names)]
    return hashlib.sha256("\n".join(sorted(filter(None, texts.values()))).encode()).hexdigest()[:32]
