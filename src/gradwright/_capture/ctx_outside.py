"""Finds code that uses an output's `grad_fn` as the Function's `ctx`, which it is in eager only.

Nothing tells us when that happens, so we read the bytecode of the user's code around the call.
"""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._findings.finding import Location
from .._findings.sources import nested_codes
from .._objects.functions import backward_of, is_library, is_ours, named_by

_OF_ANY_NODE = frozenset(dir(torch.autograd.graph.Node)) | {"requires_grad"}
_OF_EVERY_CTX = frozenset(("saved_tensors", "needs_input_grad"))
_ATTRIBUTE_OPERATIONS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")


@dataclass(frozen=True)
class _Use:
    """A read of `grad_fn`. With no `attribute`, the node goes somewhere else, as into a variable."""

    where: Location
    attribute: str | None


def _pairs(code: types.CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return itertools.pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")


def _uses(code: types.CodeType) -> Iterator[_Use]:
    for step, following in _pairs(code) if "grad_fn" in code.co_names else ():
        if step.opname == "LOAD_ATTR" and step.argval == "grad_fn":
            line = next(line for start, end, line in code.co_lines() if start <= step.offset < end)
            attribute = following.argval if following.opname in _ATTRIBUTE_OPERATIONS else None
            yield _Use(Location(code.co_filename, line or code.co_firstlineno), attribute)


def _words(code: types.CodeType) -> set[str]:
    """The names that it may use as attributes, with `getattr` too."""
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}


def _own_code(function: Any) -> list[types.CodeType]:
    methods = map(inspect.unwrap, (function.forward, function.setup_context, backward_of(function)))
    return [method.__code__ for method in methods if hasattr(method, "__code__")]


def _ctx_attributes(backward: Any) -> set[str]:
    """Those that `backward` reads, directly or by a name in a string."""
    code = getattr(inspect.unwrap(backward), "__code__", None)
    if code is None or not code.co_argcount:
        return set()
    found = {constant for constant in code.co_consts if isinstance(constant, str)}
    for step, following in _pairs(code):
        # From Python 3.13, one instruction may load two variables.
        variable = step.argval[-1] if isinstance(step.argval, tuple) and "FAST" in step.opname else step.argval
        if variable == code.co_varnames[0] and following.opname in _ATTRIBUTE_OPERATIONS:
            found.add(following.argval)
    return found


def _is_users(scope: dict[str, Any], code: types.CodeType) -> bool:
    return not is_library(str(scope.get("__name__", ""))) and not is_ours(code)


def _methods(kind: type) -> list[Any]:
    return [member for cls in kind.__mro__ if not is_library(str(cls.__module__)) for member in vars(cls).values()]


def _code_around() -> set[types.CodeType]:
    """The user's running code, the functions that it names, and the methods of the modules that it runs in."""
    found: set[types.CodeType] = set()
    pending: list[Any] = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module.__call__.__code__:
            pending += [m for kind in set(map(type, frame.f_locals["self"].modules())) for m in _methods(kind)]
        elif _is_users(frame.f_globals, frame.f_code):
            # The code of a whole file holds every function in it, and those count only if they are named.
            found.update([frame.f_code] if frame.f_code.co_name == "<module>" else nested_codes(frame.f_code))
            pending += map(frame.f_globals.get, frame.f_code.co_names)
        frame = frame.f_back
    while pending:
        value = pending.pop()
        is_new = type(value) is types.FunctionType and value.__code__ not in found
        if is_new and _is_users(value.__globals__, value.__code__):
            found.update(nested_codes(value.__code__))
            pending += named_by(value)
    return found


def use_as_ctx(function: Any) -> Location | None:
    """A line, around the running call of `function`, that may take its node for its `ctx`."""
    around = _code_around().difference(_own_code(function))
    uses = [use for code in around for use in _uses(code) if use.attribute not in _OF_ANY_NODE]
    # Such as `_saved_result`, which belongs to one of PyTorch's own nodes.
    uses = [use for use in uses if not (use.attribute or "").startswith("_")]
    if not uses:
        return None
    names = _OF_EVERY_CTX | _ctx_attributes(backward_of(function))
    is_named = any(not names.isdisjoint(_words(code)) for code in around)
    places = [use.where for use in uses if use.attribute is not None or is_named]
    return min(places, key=lambda where: (where.file, where.line), default=None)
