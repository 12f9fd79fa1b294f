"""The tensors that a `ctx` holds as plain attributes, and the lines that put them there."""

import ast
import collections
import functools
import logging
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._findings.finding import Location
from .._objects.functions import parameter_names
from .._objects.state.slots import attributes_of
from .._torch_private.functions import defines_setup_context, storage_id
from . import source
from .late import Late

# These outlive any one call, or look after what they hold.
_NOT_FOLLOWED = (type, types.ModuleType, torch.nn.Module, torch.optim.Optimizer, logging.Logger, Late)
_ATOMS = (int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_ADDING = ("append", "extend", "insert", "update", "add", "setdefault")
_MOST_OBJECTS = 2000


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Reads tables and slots only, so that no property or `__getattr__` of the user's runs."""
    if isinstance(value, dict):
        yield from ((f"{name}[{repr(key) if type(key) in _ATOMS else '...'}]", item) for key, item in dict.items(value))
    elif isinstance(value, tuple | list | collections.deque | set | frozenset):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        # An array made by `.numpy()` is a view of the tensor.
        yield name, value.base
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{part}", getattr(value, part)) for part in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield f"{name}.__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        yield f"{name}.__defaults__", value.__defaults__
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield f"{name}.<{variable}>", cell.cell_contents
    yield from ((f"{name}.{key}", item) for key, item in attributes_of(value).items())


def kept_tensors(ctx: Any, skip: Iterable[int] = ()) -> list[tuple[str, torch.Tensor]]:
    """Each tensor under `ctx`, with a name like `ctx.state['kept'][0]`. Objects whose id is in `skip` are passed by."""
    found, seen = [], {id(ctx), *skip}
    pending = collections.deque((f"ctx.{name}", value) for name, value in vars(ctx).items())
    budget = _MOST_OBJECTS
    while pending:
        name, value = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen or isinstance(value, _NOT_FOLLOWED):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.append((name, value))
        for _, member in zip(range(budget), _members(name, value), strict=False):
            pending.append(member)
            budget -= 1
    return found


def _steps(node: ast.expr) -> list[Any]:
    """`ctx.state['kept']` as `['state', 'kept']`. A key that isn't a constant is None."""
    if isinstance(node, ast.Attribute):
        return [*_steps(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return [*_steps(node.value), node.slice.value if isinstance(node.slice, ast.Constant) else None]
    return []


def stored_at(function: Any, name: str) -> Location | None:
    """The line of forward or `setup_context` that stores the tensor which `kept_tensors` calls `name`."""
    try:
        wanted = _steps(ast.parse(name.partition(".<")[0], mode="eval").body)
    except SyntaxError:
        wanted = [name.split(".")[1].partition("[")[0]]
    method = function.setup_context if defines_setup_context(function) else function.forward
    ctx = parameter_names(method, 1, 0)[0]
    best, depth = None, 0
    for node in source.nodes(method):
        places = source.targets(node)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING:
            places = [ast.Subscript(node.func.value, ast.Name("_"))]
        for place in places:
            steps = _steps(place)
            fits = len(steps) <= len(wanted) and all(a in (None, b) for a, b in zip(steps, wanted, strict=False))
            if fits and len(steps) >= max(depth, 1) and ast.unparse(place).startswith(f"{ctx}."):
                best, depth = node, len(steps)
    line = source.at(method, best)
    return line if line.line else None


def size_of(tensor: torch.Tensor) -> int:
    """The bytes that `tensor` keeps alive: a view holds all of its base."""
    if storage_id(tensor) is None:
        return tensor.numel() * tensor.element_size()
    return tensor.untyped_storage().nbytes()
