"""Fixes spelled out in the user's own code. Each function gives None where it isn't sure of the rewrite."""

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any

from .aliases import is_seen_elsewhere
from .sites import Site
from .source import Statement, Store, last_name, statement_at

REPLACE, AFTER = "Replace {} with:", "Add after {}:"
_OPERATORS: dict[str, type[ast.operator]] = {"div": ast.Div, "pow": ast.Pow}
_MODULES = {"torch", "F", "functional", "linalg", "special"}
# In-place methods whose plain twin gives the same values.
_NO_TWIN = {
    "copy_",
    "zero_",
    "fill_",
    "normal_",
    "uniform_",
    "bernoulli_",
    "random_",
    "exponential_",
    "set_",
    "resize_",
}


def edit(how: str, statement: Statement, code: str) -> str:
    return f"{how.format(statement.at().brief)}\n    {code}"


def _operand(node: ast.expr) -> str:
    """As text that can be followed by a dot."""
    text = ast.unparse(node)
    return text if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({text})"


def replaced(statement: Statement, old: ast.AST, new: str) -> str | None:
    if hasattr(statement.node, "body"):
        return None
    # A deep copy takes what its memo has for an object in the place of that object.
    changed = copy.deepcopy(statement.node, {id(old): ast.parse(new, mode="eval").body})
    return edit(REPLACE, statement, ast.unparse(changed))


def with_method(statement: Statement | None, name: str, call: str) -> str | None:
    """With `.call` after the one place where the statement reads the variable `name`."""
    reads = [
        node
        for node in (statement.expressions() if statement else ())
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load) and last_name(node) == name
    ]
    return replaced(statement, reads[0], f"{_operand(reads[0])}.{call}") if statement and len(reads) == 1 else None


def with_keyword(site: Site | None, functions: Sequence[str], keyword: str, value: bool | int) -> str | None:
    statement = statement_at(site)
    calls = statement.calls(*functions) if statement else []
    if statement is None or len(calls) != 1:
        return None
    keywords = [k for k in calls[0].keywords if k.arg != keyword] + [ast.keyword(keyword, ast.Constant(value))]
    return replaced(statement, calls[0], ast.unparse(ast.Call(calls[0].func, calls[0].args, keywords)))


def renamed(statement: Statement, old: str, new: str) -> str | None:
    """With its one call of the method `old` made a call of `new`."""
    methods = [call.func for call in statement.calls(old)]
    if len(methods) != 1 or not isinstance(methods[0], ast.Attribute):
        return None
    return replaced(statement, methods[0], f"{_operand(methods[0].value)}.{new}")


def _is_constructor(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Call) and (last_name(node.func) or "")[:1].isupper()


def detached(store: Store, keys: Sequence[Any]) -> str | None:
    """The store without the graph of the tensor that lies under `keys` in its target."""
    statement, value = store.statement, store.value
    loops = (node for node in statement.around if isinstance(node, ast.For) and statement.function is not None)
    if value is not None and any(
        isinstance(n, ast.Name) and n.id == last_name(value) for loop in loops for n in ast.walk(loop.target)
    ):
        # A logger's loop over its arguments meets numbers too.
        return None
    keys = list(keys[store.depth :])
    if keys and isinstance(value, ast.ListComp):
        value, keys = value.elt, keys[1:]
    # A call whose result has items is taken for a named tuple's constructor.
    while keys and (isinstance(value, ast.Tuple | ast.List | ast.Dict) or _is_constructor(value)):
        items: dict[Any, ast.expr] = dict(enumerate(getattr(value, "elts", getattr(value, "args", ()))))
        if isinstance(value, ast.Dict):
            items = {k.value: v for k, v in zip(value.keys, value.values, strict=True) if isinstance(k, ast.Constant)}
        value = items.get(keys.pop(0))
        if value is None:
            return None
    if len(keys) > 1 or (keys and not isinstance(keys[0], int)):
        return None

    if value is not None:
        return replaced(statement, value, without_graph(_operand(value), bool(keys)))
    simple = isinstance(statement.node, ast.Assign) and not store.depth
    return edit(AFTER, statement, f"{store.name} = {without_graph(store.name, bool(keys))}") if simple else None


def without_graph(name: str, is_sequence: bool) -> str:
    return f"tuple(part.detach() for part in {name})" if is_sequence else f"{name}.detach()"


def _inplace_keywords(statement: Statement) -> list[ast.keyword]:
    return [node for node in statement.expressions() if isinstance(node, ast.keyword) and node.arg == "inplace"]


def _without_inplace(statement: Statement) -> str | None:
    keywords = _inplace_keywords(statement)
    call = next(n for n in statement.expressions() if isinstance(n, ast.Call) and keywords[0] in n.keywords)
    if len(keywords) > 1 or (call.args and is_seen_elsewhere(statement, call.args[0], rebound=False)):
        return None
    return replaced(statement, keywords[0].value, "False")


def out_of_place(site: Site | None) -> str | None:
    """The statement with a new tensor for its write in place, unless something else counts on that write."""
    statement = statement_at(site)
    if statement is None:
        return None
    node = statement.node
    if isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Subscript):
        if is_seen_elsewhere(statement, node.target, rebound=True):
            return None
        return edit(
            REPLACE,
            statement,
            f"{ast.unparse(node.target)} = {ast.unparse(ast.BinOp(node.target, node.op, node.value))}",
        )
    if _inplace_keywords(statement):
        return None if isinstance(node, ast.Expr) else _without_inplace(statement)
    calls = [call for call in statement.expressions() if isinstance(call, ast.Call)]
    writes = [c for c in calls if (name := last_name(c.func) or "").endswith("_") and not name.endswith("__")]
    if len(writes) != 1 or not isinstance(method := writes[0].func, ast.Attribute) or method.attr in _NO_TWIN:
        return None
    written = writes[0].args[0] if last_name(method.value) in _MODULES and writes[0].args else method.value
    if is_seen_elsewhere(statement, written, rebound=isinstance(node, ast.Expr)):
        return None
    twin = ast.unparse(ast.Call(ast.Attribute(method.value, method.attr[:-1]), writes[0].args, writes[0].keywords))
    if not isinstance(node, ast.Expr):
        return replaced(statement, writes[0], twin)
    rebindable = isinstance(method.value, ast.Name) and method.value.id not in _MODULES and node.value is writes[0]
    return edit(REPLACE, statement, f"{ast.unparse(method.value)} = {twin}") if rebindable else None


def operands(site: Site | None, operation: str) -> tuple[Statement, list[ast.expr]] | None:
    """The arguments, the tensor first, of the call or operator that `site` runs."""
    statement = statement_at(site)
    if statement is None or site is None:
        return None
    found: list[tuple[ast.expr, list[ast.expr]]] = []
    for node in statement.expressions():
        if isinstance(node, ast.BinOp) and isinstance(node.op, _OPERATORS.get(operation, ())):
            found.append((node, [node.left, node.right]))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == operation:
            is_method = last_name(node.func.value) not in _MODULES
            found.append((node, [node.func.value, *node.args] if is_method else list(node.args)))
    if len(found) > 1:
        end = site.span and site.span[1::2]
        found = [(node, args) for node, args in found if (node.end_lineno, node.end_col_offset) == end]
    return (statement, found[0][1]) if len(found) == 1 else None


def straight_through(site: Site | None, operation: str) -> str | None:
    statement = statement_at(site)
    calls, found = statement.calls(operation) if statement else [], operands(site, operation)
    if found is None or len(calls) != 1 or any(isinstance(node, ast.Call) for node in ast.walk(found[1][0])):
        return None
    value = _operand(found[1][0])
    return replaced(found[0], calls[0], f"{value} + ({ast.unparse(calls[0])} - {value}).detach()")


def parameter_last(store: Store) -> str | None:
    """`Parameter(x).to(d)` as `Parameter(x.to(d))`."""
    calls = [call for call in store.statement.calls("Parameter") if call.args and call is not store.value]
    if store.value is None or len(calls) != 1:
        return None
    inner = copy.deepcopy(store.value, {id(calls[0]): calls[0].args[0]})
    return replaced(store.statement, store.value, f"{ast.unparse(calls[0].func)}({ast.unparse(inner)})")


def _is_whole(node: ast.expr) -> bool:
    number = getattr(node.operand if isinstance(node, ast.UnaryOp) else node, "value", None)
    return isinstance(number, int | float) and number % 1 == 0


def guarded_operand(site: Site | None, operation: str, index: int, guard: Callable[[str], str]) -> str | None:
    found = operands(site, operation)
    if found is None or index >= len(found[1]) or isinstance(found[1][index], ast.Constant | ast.Starred):
        return None
    if operation == "pow" and _is_whole(found[1][-1]):
        # A whole power is defined for a negative base too, which a guard would flatten.
        return None
    return replaced(found[0], found[1][index], guard(_operand(found[1][index])))
