"""The tables, by an operator's name or by `name.overload`. An entry gets every argument of the schema, in order.

A rule builds ONNX nodes. It first gets the graph and the fake results, whose dtypes its own results are converted to.
A decomposition is PyTorch code. Either may return NotImplemented.
A condition adds the guards that come before either. It first gets the graph and the operator's name.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
CONDITIONS: dict[str, Callable[..., Any]] = {}


def _entering(table: dict[str, Callable[..., Any]], names: str) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def rule(names: str) -> Callable[[_Function], _Function]:
    return _entering(RULES, names)


def decomposition(names: str) -> Callable[[_Function], _Function]:
    return _entering(DECOMPOSITIONS, names)


def condition(names: str) -> Callable[[_Function], _Function]:
    return _entering(CONDITIONS, names)
