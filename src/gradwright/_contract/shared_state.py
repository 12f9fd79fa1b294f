"""State on the class or in a global is shared by all calls, so a later forward replaces what a backward needs."""

import ast
import inspect
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._objects.functions import backward_of
from .._torch_private.functions import defines_setup_context, version
from . import codes, source
from .writes import checksum

_UNKNOWN: Any = object()
_ATOMS = (int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


@dataclass(frozen=True)
class Read:
    """An expression such as `Spike.slope` or `CACHE['x']`, in `home`, that starts outside the function."""

    home: Any
    node: ast.expr

    @property
    def text(self) -> str:
        return ast.unparse(self.node)


def _value(home: Any, node: ast.AST) -> Any:
    """Evaluates by looking in tables, so that none of the user's code runs."""
    if isinstance(node, ast.Name):
        code = home.__code__
        if node.id in code.co_freevars:
            cell = home.__closure__[code.co_freevars.index(node.id)]
            return _UNKNOWN if cell == types.CellType() else cell.cell_contents
        return home.__globals__.get(node.id, _UNKNOWN) if node.id in code.co_names else _UNKNOWN
    owner = _value(home, node.value) if isinstance(node, ast.Attribute | ast.Subscript) else _UNKNOWN
    if owner is _UNKNOWN or owner is torch:
        return _UNKNOWN
    if isinstance(node, ast.Attribute):
        found = inspect.getattr_static(owner, node.attr, _UNKNOWN)
        return found.__func__ if isinstance(found, staticmethod | classmethod) else found
    try:
        key = ast.literal_eval(node.slice)  # type: ignore[attr-defined]
        return dict.get(owner, key, _UNKNOWN) if isinstance(owner, dict) else list.__getitem__(owner, key)
    except (ValueError, TypeError, IndexError):
        return _UNKNOWN


def _with_helpers(method: Any) -> list[Any]:
    """`method` and the functions of its own file that it calls."""
    found = [inspect.unwrap(getattr(method, "__func__", method))]
    for home in found:
        for node in source.nodes(home):
            callee = _value(home, node.func) if isinstance(node, ast.Call) else None
            is_helper = isinstance(callee, types.FunctionType) and callee.__globals__ is home.__globals__
            if is_helper and callee not in found:
                found.append(callee)
    return found


def shared_reads(function: Any) -> list[Read]:
    """What backward reads from outside its arguments."""
    reads: dict[str, Read] = {}
    for home in _with_helpers(backward_of(function)):
        for node in source.nodes(home):
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load):
                root: ast.expr = node
                while isinstance(root, ast.Attribute | ast.Subscript):
                    root = root.value
                local = (*home.__code__.co_varnames, *home.__code__.co_cellvars, "torch")
                if isinstance(root, ast.Name) and root.id not in local:
                    reads.setdefault(ast.unparse(node), Read(home, node))
    return list(reads.values())


def stores(function: Any, text: str) -> list[tuple[Any, ast.AST]]:
    """The statements of forward, with its helpers, that assign to the expression `text`."""
    methods = [function.forward, *([function.setup_context] if defines_setup_context(function) else [])]
    return [
        (home, node)
        for method in methods
        for home in _with_helpers(method)
        for node in source.nodes(home)
        if any(ast.unparse(target) == text for target in source.targets(node))
    ]


def _accumulates(function: Any, text: str) -> bool:
    """Whether forward updates `text` from its old value, as for a counter. That is shared on purpose."""
    return any(
        isinstance(node, ast.AugAssign)
        or any(ast.unparse(part) == text for part in ast.walk(node.value) if isinstance(part, ast.expr))  # type: ignore[attr-defined]
        for _, node in stores(function, text)
    )


def _identity(value: Any) -> Hashable:
    """Changes when the slot is assigned or its tensor written. It holds no tensor."""
    if type(value) in _ATOMS:
        return repr(value)
    return id(value), version(value) if isinstance(value, torch.Tensor) else 0


def _content(value: Any) -> Hashable:
    """Equal for equal values: a forward that stores the same constant each time does no harm."""
    if isinstance(value, torch.Tensor):
        return value.shape, checksum(value)
    if isinstance(value, tuple | list):
        return tuple(map(_content, value))
    if type(value).__module__ == "numpy":
        return hash(value.tobytes())
    return repr(value) if type(value) in _ATOMS else None


class SharedState:
    """What the forwards of one Function left in the places that its backward reads."""

    def __init__(self, function: Any) -> None:
        self._reads = shared_reads(function)
        self._latest: dict[str, Hashable] = {}

    def snapshot(self) -> dict[str, Hashable]:
        return {read.text: _identity(_value(read.home, read.node)) for read in self._reads}

    def forward_ended(self, before: dict[str, Hashable]) -> dict[str, Hashable]:
        """Returns what this call's backward should find."""
        expected = {}
        for read in self._reads:
            value = _value(read.home, read.node)
            if _identity(value) != before[read.text]:
                self._latest[read.text] = _content(value)
            if read.text in self._latest or type(value) in _ATOMS:
                expected[read.text] = _content(value)
        return expected

    def replaced(self, expected: dict[str, Hashable]) -> dict[str, Hashable]:
        """Before backward: the places that hold what another forward left, for `judge`."""
        found = {}
        for read in self._reads:
            if read.text in expected and self._latest.get(read.text, expected[read.text]) != expected[read.text]:
                value = _value(read.home, read.node)
                if _content(value) == self._latest[read.text]:
                    found[read.text] = _identity(value)
        return found

    def judge(self, function: Any, replaced: dict[str, Hashable]) -> Iterator[Finding]:
        """After backward. A place that backward refilled itself is a cache."""
        now = self.snapshot() if replaced else {}
        for read in self._reads:
            if (
                read.text in replaced
                and now[read.text] == replaced[read.text]
                and not _accumulates(function, read.text)
            ):
                yield finding(function, read)
                return


def finding(function: Any, read: Read) -> Finding:
    written: Location = source.at(*next(iter(stores(function, read.text)), (function.forward, None)))
    return codes.SHARED_STATE(
        f"{function.__name__} keeps {read.text} outside ctx, and another forward replaced it before this call's "
        "backward read it",
        written,
        related=(source.at(read.home, read.node, "backward reads the later call's value here"),),
    )
