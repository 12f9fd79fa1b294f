"""Tells whether the code that is running is meant to fail."""

import ast
import re

from .evidence import source
from .evidence.sites import UserCode

_EXPECTING = re.compile(r"raises|RaisesGroup|assert_?[rR]aises\w*")


def _expects(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_EXPECTING.fullmatch(source.last_name(node.func) or ""))


def inside_raises(user: UserCode) -> bool:
    """Whether one of the user's running lines is in a block or a call of `pytest.raises` or `assertRaises`."""
    for statement in filter(None, map(source.statement_at, user.stack())):
        blocks = [node for node in statement.around if isinstance(node, ast.With)]
        contexts = [item.context_expr for block in blocks for item in block.items]
        if any(map(_expects, (*contexts, *statement.expressions()))):
            return True
    return False
