"""Finds the syntax tree of a function, and makes sure that it is the code which would really run."""

import ast
import copy
import functools
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..._findings.sources import (
    Doubt,
    compiles_to,
    definitions_of,
    is_code_of,
    lines_of,
    lines_on_disk,
    parsed,
    set_doubt,
)
from ..._objects.functions import in_torch

Definition = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_DIFFERS = Doubt("the file has changed since it was imported, or an import hook rewrote it", quotable=True)
_NOT_INTERPRETED = ("ClassDef", "AsyncFunctionDef", "TryStar", "TypeAlias", "Await", "YieldFrom")


@dataclass(frozen=True)
class Source:
    node: Definition
    body: list[ast.stmt]
    globals: frozenset[str]
    is_generator: bool
    # The names that only its comprehensions bind. From Python 3.12, its code lists them among its own variables.
    hidden: frozenset[str]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `node`, without the insides of nested functions."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.Lambda):
            yield from own_nodes(child)


def _bound_by(target: ast.expr) -> list[ast.Name]:
    return [node for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


@functools.lru_cache(maxsize=4096)
def targets_of(node: Comprehension) -> list[str]:
    """The variables of a comprehension's own scope."""
    return [name.id for clause in node.generators for name in _bound_by(clause.target)]


def _hidden_names(inner: list[ast.AST]) -> frozenset[str]:
    targets = {name for node in inner if isinstance(node, ast.comprehension) for name in _bound_by(node.target)}
    bound: set[str | None] = set()
    for node in inner:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in targets:
            bound.add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
    return frozenset(name.id for name in targets if name.id not in bound)


def _is_plain_producer(inner: list[ast.AST]) -> bool:
    """Whether a generator only hands out items from a loop. One that takes values or cleans up is left to Python."""
    statements = [node.value for node in inner if isinstance(node, ast.Expr)]
    protected = [
        child for node in inner if isinstance(node, ast.Try | ast.With | ast.Match) for child in own_nodes(node)
    ]
    yields = [node for node in inner if isinstance(node, ast.Yield)]
    has_loop = any(isinstance(node, ast.For | ast.While) for node in inner)
    return has_loop and all(node in statements and node not in protected for node in yields)


def _uses_type_parameters(node: ast.AST) -> bool:
    """Whether this is a generic function with more use for its type parameters than in its signature."""
    if not isinstance(node, ast.FunctionDef):
        return False
    names = {parameter.name for parameter in getattr(node, "type_params", ())}
    return bool(names) and any(getattr(child, "id", None) in names for part in node.body for child in ast.walk(part))


def _locate(code: types.CodeType, text: str) -> Definition | None:
    nodes = definitions_of(code, text)
    if len(nodes) == 1 and in_torch(code):
        return nodes[0]
    if not compiles_to(text, code):
        return None
    if len(nodes) > 1 and hasattr(code, "co_positions"):
        spots = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        nodes = [node for node in nodes if spots and all(_within(spot, node) for spot in spots)]
        if len(nodes) > 1:
            # Lambdas inside one another, from the outermost. The code is that of the last whose body it lies in.
            bodies: list[tuple[Definition, ast.expr]] = [
                (node, node.body) for node in nodes if isinstance(node, ast.Lambda)
            ]
            nodes = [node for node, body in bodies if any(_within(spot, body) for spot in spots)][-1:]
    elif len(nodes) > 1:
        # Python 3.10 has no columns to tell the lambdas on one line apart.
        around = [top for top in parsed(text).body if (top.end_lineno or 0) >= code.co_firstlineno][:1]
        nodes = [node for top in around for node in nodes if is_code_of(node, top, code)][:1]
    return nodes[0] if len(nodes) == 1 else None


def _within(spot: tuple[int, int | None], node: ast.expr | ast.stmt) -> bool:
    return (node.lineno, node.col_offset) <= spot < (node.end_lineno, node.end_col_offset)


class _AsLoops(ast.NodeTransformer):
    """Writes the statement `yield from items` as a loop."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(node.value, ast.YieldFrom):
            return node
        name = f"<item {node.lineno}>"
        loop = ast.For(
            ast.Name(name, ast.Store()), node.value.value, [ast.Expr(ast.Yield(ast.Name(name, ast.Load())))], []
        )
        return ast.fix_missing_locations(ast.copy_location(loop, node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        """A nested function is compiled from its tree, and gets its own turn."""
        return node


def describe(node: Definition, *, is_context: bool = False) -> Source | None:
    """None if the function uses syntax that the interpreter leaves to Python. A `contextmanager` `is_context`."""
    if any(isinstance(child, ast.YieldFrom) for child in own_nodes(node)):
        node = copy.deepcopy(node)
        _AsLoops().generic_visit(node)
    inner = list(own_nodes(node))
    for child in inner:
        name = getattr(child, "attr", None) or getattr(child, "id", "")
        if type(child).__name__ in _NOT_INTERPRETED or (name.startswith("__") and not name.endswith("__")):
            return None
    yields = any(isinstance(child, ast.Yield) for child in inner)
    if (yields and not (_is_plain_producer(inner) or is_context)) or any(map(_uses_type_parameters, inner)):
        return None
    body = node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node.body)]
    declared = frozenset(name for child in inner if isinstance(child, ast.Global) for name in child.names)
    return Source(node, list(body), declared, yields, _hidden_names(inner))


# The code object is kept so that its identity stays its own: equal code can stand in two files.
_known: dict[int, tuple[types.CodeType, Source | None]] = {}
_contexts: dict[int, tuple[types.CodeType, Source | None]] = {}


def _is_left_to_python(generator: types.CodeType) -> bool:
    """PyTorch's own walk over whole models. Only those over buffers must see what the recording has assigned."""
    return in_torch(generator) and generator.co_name not in ("buffers", "named_buffers", "_named_members")


def _definition_in(text: str, code: types.CodeType) -> Definition | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _locate(code, text)
    except (SyntaxError, ValueError):
        return None


def source_of(function: types.FunctionType) -> Source | None:
    code = function.__code__
    if id(code) not in _known:
        text = "".join(lines_of(code, function.__globals__))
        node = _definition_in(text, code)
        if text and not in_torch(code):
            set_doubt(code, None if compiles_to(text, code) else _DIFFERS)
        source = describe(node) if node else None
        _known[id(code)] = code, None if source and source.is_generator and _is_left_to_python(code) else source
    return _known[id(code)][1]


def context_source_of(function: types.FunctionType) -> Source | None:
    """For the generator of a `contextmanager`. If Python ran it, we would miss the settings that it enters."""
    code = function.__code__
    if id(code) not in _contexts:
        node = _definition_in("".join(lines_of(code, function.__globals__)), code)
        _contexts[id(code)] = code, describe(node, is_context=True) if node else None
    return _contexts[id(code)][1]


def is_edited(function: types.FunctionType) -> bool:
    """Whether its file, as it is now, holds other code. `source_of` may have read the file before the edit."""
    code = function.__code__
    text = "".join(lines_on_disk(code.co_filename, function.__globals__))
    return bool(text) and not compiles_to(text, code)


@functools.lru_cache(maxsize=1024)
def nested_code(node: Definition, file: str, visible: tuple[str, ...]) -> types.CodeType:
    """The code of a function defined inside interpreted code, where the names in `visible` are variables."""
    outer = ast.parse(f"def outer({', '.join(visible)}): pass")
    assert isinstance(outer.body[0], ast.FunctionDef)
    # Type parameters would put a scope of their own around it.
    plain: Any = copy.copy(node)
    plain.type_params = []
    outer.body[0].body = [plain if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(plain), node)]
    module = compile(outer, file, "exec", dont_inherit=True)
    wrapper = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    # Decorators and defaults come first, and may hold lambdas of their own.
    code = [c for c in wrapper.co_consts if isinstance(c, types.CodeType)][-1]
    _known[id(code)] = code, describe(node)
    return code
