"""Lines in a Function's source. Rules are decided by running; the text only says where to point."""

import ast
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from .._findings.finding import Location, defined_at
from .._findings.sources import definitions_of, lines_of

_RESHAPING = {"unsqueeze", "squeeze", "t", "transpose", "swapaxes", "swapdims", "as_strided"}


def code_of(method: Any) -> types.CodeType | None:
    return getattr(inspect.unwrap(method), "__code__", None)


@functools.lru_cache(maxsize=256)
def _nodes(code: types.CodeType, text: str) -> tuple[ast.AST, ...]:
    found = [node for node in definitions_of(code, text) if isinstance(node, ast.FunctionDef)]
    return tuple(inner for node in found[:1] for statement in node.body for inner in _walk(statement))


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def nodes(method: Any) -> tuple[ast.AST, ...]:
    """The syntax nodes of a function's body in the order of the text, less nested functions. Empty with no source."""
    code = code_of(method)
    namespace = getattr(inspect.unwrap(method), "__globals__", None)
    return _nodes(code, "".join(lines_of(code, namespace))) if code else ()


def at(method: Any, node: ast.AST | None, note: str = "") -> Location:
    """The line of `node`, or the `def` line."""
    place = defined_at(method)
    return Location(place.file, getattr(node, "lineno", place.line), note)


def returns(method: Any) -> list[ast.Return]:
    return [node for node in nodes(method) if isinstance(node, ast.Return)]


def return_that_ran(method: Any, last_line: int | None, count: int | None = None) -> ast.Return | None:
    """The `return` around the last line that ran, if that is known; else the last one that could give `count` items."""
    found = returns(method)
    ran = [node for node in found if last_line and node.lineno <= last_line <= (node.end_lineno or 0)]
    fitting = [node for node in found if len(returned_items(node)) == count]
    return next(reversed(ran or fitting or found), None)


def returned_items(node: ast.Return | None) -> list[ast.expr]:
    if node is None or node.value is None:
        return []
    return node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]


def targets(node: ast.AST) -> list[ast.expr]:
    """What a statement assigns to."""
    if isinstance(node, ast.Assign):
        return [item for t in node.targets for item in (t.elts if isinstance(t, ast.Tuple | ast.List) else [t])]
    return [node.target] if isinstance(node, ast.AugAssign | ast.AnnAssign) else []


def computed_at(method: Any, returned: ast.Return | None, position: int, note: str = "") -> Location:
    """The line that last assigns item `position` of a `return`, or the line of that item itself."""
    items = returned_items(returned)
    if position >= len(items) or any(isinstance(item, ast.Starred) for item in items):
        return at(method, returned, note)
    item = items[position]
    assignments = [
        node
        for node in nodes(method)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
        and node.lineno < item.lineno
        and not isinstance(node.value, ast.Constant)
        and any(isinstance(item, ast.Name) and ast.unparse(target) == item.id for target in targets(node))
    ]
    return at(method, assignments[-1] if assignments else item, note)


def only_reshapes(text: str) -> bool:
    """Whether `text` works in place, and only by methods that change a view's shape and no element."""
    methods = set(re.findall(r"\.(\w*[^\W_])_\(", text)) - {"requires_grad"}
    other_writes = re.search(r"[-+*/%&|^@]=|\]\s*=[^=]|\b(out|inplace)\s*=[^=]", text)
    return bool(methods) and methods <= _RESHAPING and not other_writes


def first_write(method: Any) -> Location:
    """The first line that looks like an in-place operation, for a write that we could not follow line by line."""
    for node in nodes(method):
        called = node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""
        if (
            (called.endswith("_") and not called.endswith("__"))
            or (isinstance(node, ast.keyword) and node.arg in ("out", "inplace"))
            or isinstance(node, ast.AugAssign)
            or any(isinstance(target, ast.Subscript) for target in targets(node))
        ):
            return at(method, node)
    return at(method, None)
