"""Follows a Python value through the source by its names, where no probe can follow it."""

import ast
from collections.abc import Collection, Iterable

from .sites import Site, Stack
from .source import Statement, Store, is_graph_free, last_name, statement_at, statements, stores_in

_MOST_STATEMENTS = 200
# What these store is read under names that their source doesn't show.
_SETTERS = ("__setattr__", "__setitem__", "__set__")


def _readers(statement: Statement, files: Iterable[str]) -> list[Statement]:
    """The statements that read what this one stores. An attribute can be read anywhere."""
    found = []
    for store in stores_in(statement):
        name, anywhere = last_name(store.target) or "", isinstance(store.target, ast.Attribute)
        for other in statements(files if anywhere else [statement.file]):
            if (anywhere or statement.function in (None, other.function)) and other.mentions(name):
                found.append(other)
    return found


def leads_to(start: Stack, sites: Collection[Site], files: Iterable[str]) -> bool:
    """Whether the value computed at `start` may be used by the code at any of `sites`. One that is logged is not."""
    first = statement_at(start[0]) if start else None
    callers = list(filter(None, map(statement_at, start[1:])))
    lines = {(site.code.co_filename, site.line) for site in sites}
    reached = [first] if first else []
    for statement in reached:
        if any((statement.file, line) in lines for line in range(statement.node.lineno, statement.last_line + 1)):
            return True
        onwards = _readers(statement, files)
        if isinstance(statement.node, ast.Return):
            onwards += [caller for caller in callers if caller not in reached][:1]
        reached += [other for other in dict.fromkeys(onwards) if other not in reached][
            : _MOST_STATEMENTS - len(reached)
        ]
    return False


def _uses(store: Store, files: Iterable[str]) -> list[Statement]:
    """The statements that read what is stored. A local variable is read only in its function."""
    statement, name = store.statement, last_name(store.target) or ""
    function = statement.function
    is_local = isinstance(store.target, ast.Name) and function is not None and store.how in ("assign", "unpack")
    if is_local and not any(
        isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(function or statement.node)
    ):
        return [other for other in statements([statement.file]) if function in other.around and other.reads(name)]
    return [other for other in statements(files) if other.reads(name)]


def may_train(store: Store, in_loss: Collection[Site], files: Iterable[str]) -> bool:
    """Whether what is stored may be read into a loss: at `in_loss`, by a backward, or by an unseen caller."""
    home = store.statement.function
    if home is not None and home.name in _SETTERS:
        return True
    reached = _uses(store, files)
    for statement in reached:
        if len(reached) > _MOST_STATEMENTS or statement.calls("backward") or any(map(statement.covers, in_loss)):
            return True
        kept = [other for other in stores_in(statement) if not is_graph_free(other.value)]
        onwards = [reader for other in kept for reader in _uses(other, files)]
        node, function = statement.node, statement.function
        if isinstance(node, ast.Return) and function is not None and not is_graph_free(node.value):
            callers = [other for other in statements(files) if other.mentions(function.name)]
            # Python and torch call these by themselves.
            if not callers or function.name == "forward" or function.name.startswith("__"):
                return True
            onwards += callers
        reached += [other for other in dict.fromkeys(onwards) if other not in reached]
    return False
