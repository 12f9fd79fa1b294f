"""Whether a write in place is seen under another name, which a new tensor in its place would leave unchanged."""

import ast

from .source import Statement, last_name, statements, stores_in

_VIEWS = {
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute", "expand"),
    *("narrow", "select", "diagonal", "chunk", "split", "unbind", "detach"),
}


def _viewed(value: ast.expr) -> ast.expr | None:
    """The variable or attribute whose memory an expression shares. None if it computes a new tensor."""
    while True:
        if isinstance(value, ast.Subscript):
            value = value.value
        elif isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _VIEWS:
            value = value.func.value
        else:
            return value if isinstance(value, ast.Name | ast.Attribute) else None


def _beside(statement: Statement) -> list[Statement]:
    return [other for other in statements([statement.file]) if other.function is statement.function]


def _is_read_after(statement: Statement, name: str) -> bool:
    later = (other for other in _beside(statement) if other.node.lineno > statement.node.lineno)
    return any(other.reads(name) for other in later)


def _is_parameter(statement: Statement, name: str) -> bool:
    arguments = ast.walk(statement.function.args) if statement.function else ()
    return any(isinstance(node, ast.arg) and node.arg == name for node in arguments)


def _shared_with_another(statement: Statement, name: str) -> bool:
    """Whether the variable was last bound to an attribute, a loop's item, or a variable that is used again."""
    earlier = [other for other in _beside(statement) if other.node.lineno < statement.node.lineno]
    stores = [s for other in earlier for s in stores_in(other) if s.name == name and s.how in ("assign", "unpack")]
    if not stores:
        # The caller sees a write to an argument, unless it takes a result in its place.
        return _is_parameter(statement, name) and not _is_read_after(statement, name)
    node = stores[-1].statement.node
    if isinstance(node, ast.For):
        return not _is_read_after(statement, name)
    origin = _viewed(stores[-1].value or node.value)  # type: ignore[attr-defined]
    if isinstance(origin, ast.Name):
        return origin.id != name and _is_read_after(statement, origin.id)
    return origin is not None


def is_seen_elsewhere(statement: Statement, written: ast.expr, *, rebound: bool) -> bool:
    """Whether anything but the statement's result shows its write to `written`.

    `rebound` says that the rewritten statement gives that variable the new tensor.
    """
    origin = _viewed(written)
    if origin is None or last_name(origin) == "data":
        # A write through `.data` is the very thing that other readers should not see.
        return False
    if not isinstance(origin, ast.Name):
        return not rebound
    rebound = rebound or any(store.name == origin.id for store in stores_in(statement))
    if not rebound:
        return _is_read_after(statement, origin.id)
    return _shared_with_another(statement, origin.id)
