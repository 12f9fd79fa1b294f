"""Which errors some code could catch, judged without running it."""

import ast
import contextlib
import dis
import functools
import types
from collections.abc import Iterable
from typing import Any

from .source import own_nodes, source_of

# What an operation on tensors or numbers can raise.
_OF_OPERATORS = (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError)
_MATCHING = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")
# How a bare `except:` starts, from Python 3.11 and before.
_BARE = (("PUSH_EXC_INFO", "POP_TOP"), ("POP_TOP", "POP_TOP", "POP_TOP"))


def catches_operators(kinds: Iterable[Any]) -> bool:
    """A class of the user's counts too, since an inner handler may raise it in the place of another."""
    return any(
        getattr(kind, "__module__", "") != "builtins"
        or not isinstance(kind, type)
        or any(issubclass(kind, own) or issubclass(own, kind) for own in _OF_OPERATORS)
        for kind in kinds
    )


def jumps(statements: list[ast.stmt]) -> bool:
    inner = (child for statement in statements for child in (statement, *own_nodes(statement)))
    return any(isinstance(child, ast.Return | ast.Break | ast.Continue) for child in inner)


def only_raises(handler: ast.ExceptHandler) -> bool:
    return isinstance(handler.body[-1], ast.Raise) and not jumps(handler.body)


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> tuple[str, ...]:
    return tuple(instruction.opname for instruction in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _has_except(code: types.CodeType) -> bool:
    names = _instructions(code)
    starts = {names[index : index + len(bare)] for index in range(len(names)) for bare in _BARE}
    is_bare = _BARE[0] in starts or (_BARE[1] in starts and "SETUP_FINALLY" in names)
    return is_bare or any(name in _MATCHING for name in names)


def has_handler(code: types.CodeType) -> bool:
    """For code that runs as it is, whose context managers we don't see."""
    return _has_except(code) or "WITH_EXCEPT_START" in _instructions(code)


def suppressed_by(manager: Any) -> tuple[Any, ...]:
    """The classes of exceptions that a `with` statement may end with no error."""
    if isinstance(manager, contextlib.suppress):
        return tuple(getattr(manager, "_exceptions", [BaseException]))
    generator, method = getattr(manager, "__dict__", {}).get("gen"), type(manager).__exit__
    if type(generator) is types.GeneratorType:
        may_suppress = _has_except(generator.gi_code) or "suppress" in generator.gi_code.co_names
    elif type(method) is not types.FunctionType:
        may_suppress = False
    elif (source := source_of(method)) is None:
        may_suppress = True
    else:
        results = [node.value for node in own_nodes(source.node) if isinstance(node, ast.Return) and node.value]
        may_suppress = not all(isinstance(result, ast.Constant) and not result.value for result in results)
    return (BaseException,) if may_suppress else ()
