"""Code that uses a tensor which only some calls have, as an attention mask that is None where nothing is masked.

It is recorded twice, as the two sides of a branch on whether the tensor is there. The branch goes around the whole
function that is given the tensor, so that all its tests for None are settled, or else around the one statement.
"""

import ast
import functools
from typing import Any

from ..._objects.state import Slot
from ..policy import Fork, Restart
from ..symbols import Maybe, Sym
from .machine import Frame, Machine

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


@functools.lru_cache(maxsize=4096)
def as_branch(node: ast.AST, body: tuple[ast.stmt, ...]) -> ast.If:
    return ast.copy_location(ast.If(ast.Constant(None), list(body), list(body)), node)


def open_flag(frame: Frame) -> Any:
    """Whether the first tensor is there, among the variables that may still be a tensor or None. None if none may."""
    values = (Slot(cell).read() for cell in frame.cells.values())
    flags = (value.present.recorder.decided(value.present) for value in values if type(value) is Maybe)
    return next((flag for flag in flags if type(flag) is Sym), None)


def request_split(m: Machine, optional: Maybe) -> None:
    """Called before `optional` is fixed as in the example. Starts over if a branch could keep it open."""
    policy = m.recorder.policy
    holding = [f for f in m.frames if any(Slot(cell).read() is optional for cell in f.cells.values())]
    if not holding or policy.concrete:
        return
    frame = holding[-1]
    places: list[Any] = [frame.definition] if any(arg is optional for arg in frame.arguments) else []
    places += [frame.statement] if isinstance(frame.statement, _SIMPLE) else []
    for place in places:
        if Fork(place) not in policy.splits:
            policy.splits.add(Fork(place))
            raise Restart
