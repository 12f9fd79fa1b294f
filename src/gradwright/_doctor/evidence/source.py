"""The user's statements: which one is at a line, and which one stores into a variable."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import final

from ..._findings.finding import Location
from ..._findings.sources import lines_in, parsed
from .holders import Holder
from .sites import Site, Stack

_ADDING = {"append", "appendleft", "add", "extend", "insert", "put", "put_nowait", "setdefault", "update"}
_GRAPH_FREE_CALLS = {
    *("detach", "item", "tolist", "numpy", "float", "int", "len", "dict", "list", "deque", "defaultdict", "fromkeys"),
    *("zeros", "ones", "empty", "full", "rand", "randn", "tensor", "zeros_like", "ones_like", "new_zeros"),
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


@final
@dataclass(frozen=True, eq=False)
class Statement:
    file: str
    node: ast.stmt
    # The statements around it, the outermost first.
    around: tuple[ast.stmt, ...]

    @property
    def last_line(self) -> int:
        """Of a compound statement, the last line of its header."""
        body = getattr(self.node, "body", None)
        return max(body[0].lineno - 1, self.node.lineno) if body else self.node.end_lineno or self.node.lineno

    @property
    def function(self) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        return next((node for node in reversed(self.around) if isinstance(node, _SCOPES)), None)

    @property
    def loop(self) -> ast.stmt | None:
        """The innermost loop around it, within its function."""
        inner = next((n for n in reversed(self.around) if isinstance(n, (ast.For, ast.While, *_SCOPES))), None)
        return None if isinstance(inner, _SCOPES) else inner

    def runs_in(self, stack: Stack) -> bool:
        """Whether it belongs to one of the functions, or the module, that `stack` passes through."""
        others = filter(None, map(statement_at, stack))
        return any(other.file == self.file and other.function is self.function for other in others)

    def covers(self, site: Site) -> bool:
        return site.code.co_filename == self.file and self.node.lineno <= site.line <= self.last_line

    def at(self, note: str = "") -> Location:
        return Location(self.file, self.node.lineno, note)

    def expressions(self) -> Iterator[ast.AST]:
        """Its own, without those of the statements inside it."""
        for child in ast.iter_child_nodes(self.node):
            if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from ast.walk(child)

    def mentions(self, name: str) -> bool:
        return any(last_name(node) == name for node in self.expressions())

    def reads(self, name: str) -> bool:
        """Whether it uses the value of a variable or attribute. A method of that name doesn't count."""
        nodes = list(self.expressions())
        # As in `getattr(self, "state")`.
        if any(isinstance(node, ast.Constant) and node.value == name for node in nodes):
            return True
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        updated = self.node.target if isinstance(self.node, ast.AugAssign) else None
        named = (node for node in nodes if last_name(node) == name and node not in called)
        return any(isinstance(getattr(node, "ctx", None), ast.Load) or node is updated for node in named)

    def calls(self, *names: str) -> list[ast.Call]:
        return [node for node in self.expressions() if isinstance(node, ast.Call) and last_name(node.func) in names]


def last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


@functools.lru_cache(maxsize=32)
def _parse(file: str, text: str) -> tuple[Statement, ...]:
    found: list[Statement] = []

    def visit(node: ast.AST, around: tuple[ast.stmt, ...]) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                found.append(Statement(file, child, around))
                visit(child, (*around, child))
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                visit(child, around)

    visit(parsed(text), ())
    return tuple(found)


def statements(files: Iterable[str]) -> Iterator[Statement]:
    for file in list(files):
        yield from _parse(file, "".join(lines_in(file)))


def statement_at(site: Site | None) -> Statement | None:
    if site is None or not site.at().text:
        return None
    matches = [statement for statement in statements([site.code.co_filename]) if statement.covers(site)]
    _, _, column, _ = site.span or (None,) * 4
    # Several may share a line.
    begun = [s for s in matches if column is None or (s.node.lineno, s.node.col_offset) <= (site.line, column)]
    return (begun or matches)[-1] if matches else None


def find(files: Iterable[str], test: Callable[[Statement], object]) -> Statement | None:
    return next(filter(test, statements(files)), None)


def switched_by(stack: Stack, names: str, *, outermost: bool = False) -> Location | None:
    """The `with` or the decorator around these calls that has one of `names`, which is a pattern."""
    found = []
    for site in stack:
        statement = statement_at(site)
        for node in reversed(statement.around if statement else ()):
            switches = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
            for switch in (*switches, *getattr(node, "decorator_list", ())):
                if re.search(rf"\b({names})\b", ast.unparse(switch)):
                    found.append(Location(site.code.co_filename, switch.lineno))
    return found[-1 if outermost else 0] if found else None


def gradients_off(stack: Stack) -> Location | None:
    """What turned gradients off around the innermost of these calls."""
    return switched_by(stack, "no_grad|inference_mode|set_grad_enabled")


@final
@dataclass(frozen=True)
class Store:
    """A statement that puts `value` into `target`, or into an item of it.

    `how` is "assign", "item", "add" (a container's method), "write" (a tensor's in-place method), "update" (`+=`) or
    "unpack", for which `value` is None. `depth` counts the subscripts and containers between target and value.
    """

    statement: Statement
    target: ast.expr
    value: ast.expr | None
    how: str
    depth: int = 0

    @property
    def name(self) -> str:
        return ast.unparse(self.target)

    @property
    def holder(self) -> Holder:
        function = self.statement.function
        scope = None if isinstance(self.target, ast.Attribute) else function.name if function else "<module>"
        return Holder(self.name, last_name(self.target) or "", scope, self.statement.file)

    @property
    def accumulates(self) -> bool:
        """Whether the new value is made from the old one."""
        whole = self.value or getattr(self.statement.node, "value", None)
        reads = ast.walk(whole) if whole else ()
        return self.how in ("update", "write") or any(
            isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) == self.name for node in reads
        )


def _assigned(statement: Statement, target: ast.expr, value: ast.expr | None, how: str) -> Iterator[Store]:
    if isinstance(target, ast.Tuple | ast.List):
        paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
        for index, item in enumerate(target.elts):
            part = value.elts[index] if paired and isinstance(value, ast.Tuple) else None
            yield from _assigned(statement, item, part, how if paired else "unpack")
        return
    depth = 0
    while isinstance(target, ast.Subscript):
        target, depth = target.value, depth + 1
    if last_name(target):
        yield Store(statement, target, value, "item" if depth and how == "assign" else how, depth)


def stores_in(statement: Statement) -> Iterator[Store]:
    node = statement.node
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from _assigned(statement, target, node.value, "assign")
    elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
        yield from _assigned(
            statement, node.target, node.value, "update" if isinstance(node, ast.AugAssign) else "assign"
        )
    elif isinstance(node, ast.For):
        yield from _assigned(statement, node.target, None, "unpack")
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        call = node.value
        if not (isinstance(call.func, ast.Attribute) and call.args):
            return
        method, target, depth = call.func.attr, call.func.value, 0
        if method == "register_buffer" and isinstance(call.args[0], ast.Constant) and len(call.args) > 1:
            yield Store(statement, ast.Attribute(target, str(call.args[0].value)), call.args[1], "assign")
            return
        # Through `table[key]`, `table.setdefault(key, [])` and `average.mul_(0.9)`.
        while isinstance(target, ast.Subscript | ast.Call):
            inner = target.value if isinstance(target, ast.Subscript) else getattr(target.func, "value", None)
            if inner is None:
                return
            target, depth = inner, depth + 1
        if last_name(target) and method in _ADDING:
            yield Store(statement, target, call.args[-1], "add", depth + (method not in ("extend", "update")))
        elif last_name(target) and method.endswith("_"):
            yield Store(statement, target, call.args[0], "write")


def is_graph_free(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Tuple | ast.List | ast.Dict):
        return all(map(is_graph_free, value.values if isinstance(value, ast.Dict) else value.elts))
    if isinstance(value, ast.ListComp | ast.GeneratorExp | ast.DictComp):
        return is_graph_free(value.value if isinstance(value, ast.DictComp) else value.elt)
    if isinstance(value, ast.Call) and last_name(value.func) == "tuple" and value.args:
        return is_graph_free(value.args[0])
    if isinstance(value, ast.Call):
        # `float(x)` has no graph, and `x.float()` has.
        name = last_name(value.func)
        return name in _GRAPH_FREE_CALLS and not (name == "float" and isinstance(value.func, ast.Attribute))
    return isinstance(value, ast.Constant) or (isinstance(value, ast.Attribute) and value.attr == "data")


def _in_scope(store: Store, holder: Holder) -> bool:
    if holder.scope is None:
        return isinstance(store.target, ast.Attribute) or any(
            isinstance(node, ast.ClassDef) for node in store.statement.around[-1:]
        )
    if isinstance(store.target, ast.Attribute):
        return False
    if holder.scope == "<module>":
        # A function can fill a global container, or declare the name global.
        function = store.statement.function
        declares = function and any(isinstance(n, ast.Global) and holder.name in n.names for n in ast.walk(function))
        return function is None or store.how in ("add", "item", "write") or bool(declares)
    names = [node.name for node in store.statement.around if isinstance(node, _SCOPES)]
    return store.statement.file == holder.file and holder.scope in names


def store_of(
    holder: Holder, files: Iterable[str], made_at: Stack = (), *, with_graph: bool = True, growing: bool = False
) -> Store | None:
    """The statement that most likely gave `holder` its value, which was computed at `made_at`."""

    def score(store: Store) -> tuple[float, ...]:
        statement, function = store.statement, store.statement.function
        same_file = [site.line for site in made_at if site.code.co_filename == statement.file]
        after = min((statement.node.lineno - line for line in same_file if statement.node.lineno >= line), default=1e6)
        return (
            not (with_graph and is_graph_free(store.value)),
            any(map(statement.covers, made_at)),
            with_graph and (function is None or function.name != "__init__"),
            (with_graph or growing) and bool(holder.keys) == (store.depth > 0),
            statement.file == holder.file,
            -after,
        )

    stores = [
        store
        for statement in statements({**dict.fromkeys(files), holder.file: None})
        for store in stores_in(statement)
        if last_name(store.target) == holder.name and _in_scope(store, holder)
    ]
    best = max(stores, key=score, default=None)
    return best if best and score(best)[0] else None
