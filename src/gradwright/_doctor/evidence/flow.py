"""Follows a Python value through the source by its names, where no probe can follow it."""

import ast
from collections.abc import Collection, Iterable

from .sites import Site, Stack
from .source import Statement, last_name, statement_at, statements, stores_in

_MOST_STATEMENTS = 200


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
