"""The text behind a code object. Its file may be gone, in an archive, or edited since Python read it."""

import __future__

import ast
import copy
import functools
import linecache
import os
import types
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import asserts

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Doubt:
    """Why a line of a file can't be taken for the code that runs. If it is `quotable`, it is at least in its place."""

    reason: str
    quotable: bool = False


# The lines that we last read of each file. `linecache` drops its own once the file is edited.
_read: dict[str, list[str]] = {}
# By file and line.
_doubts: dict[str, dict[int, Doubt]] = {}


def lines_on_disk(file: str, namespace: dict[str, Any] | None = None) -> list[str]:
    """`namespace` leads to the module's loader, which can read an archive."""
    linecache.checkcache(file)
    return linecache.getlines(file, namespace)


def lines_in(file: str) -> list[str]:
    """The lines of the text that runs, as far as we know it."""
    return _read.get(file) or linecache.getlines(file)


def line_at(file: str, number: int) -> str:
    lines = lines_in(file)
    return lines[number - 1] if 0 < number <= len(lines) else ""


def doubt_at(file: str, line: int) -> Doubt | None:
    return _doubts.get(file, {}).get(line)


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> ast.Module:
    """The syntax tree of a file, which nobody may change. It is empty if the text is no Python."""
    try:
        # Python has already warned about the file, and where warnings are errors it would not parse.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    """By the first line, as a code object counts it."""
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(parsed(text)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
            found.setdefault(first, []).append(node)
    return found


def definitions_of(code: types.CodeType, text: str) -> list[ast.FunctionDef | ast.Lambda]:
    """The definitions in `text` that have the name and first line of `code`."""
    nodes = _definitions(text).get(code.co_firstlineno, [])
    return [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of every function inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_codes(constant)


def set_doubt(code: types.CodeType, doubt: Doubt | None) -> None:
    if doubt is None and code.co_filename not in _doubts:
        return
    known = _doubts.setdefault(code.co_filename, {})
    numbers = [code.co_firstlineno, *(line for inner in nested_codes(code) for _, _, line in inner.co_lines() if line)]
    for line in range(code.co_firstlineno, max(numbers) + 1):
        if doubt is None:
            known.pop(line, None)
        else:
            known[line] = doubt


def _fingerprint(code: types.CodeType) -> tuple[object, ...]:
    constants = [_fingerprint(c) if isinstance(c, types.CodeType) else _constant(c) for c in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_varnames, code.co_freevars, tuple(constants)


def _constant(value: object) -> object:
    return value if isinstance(value, frozenset) else repr(value)


@functools.lru_cache(maxsize=256)
def _compiled(text: str, flags: int) -> list[types.CodeType]:
    """The code objects of a file, both as a module gets them and as a notebook does, statement by statement."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            units = [parsed(text)]
            if "import" in text:
                units += [ast.Module([statement], []) for statement in units[0].body]
            return [
                code for unit in units for code in nested_codes(compile(unit, "", "exec", flags, dont_inherit=True))
            ]
    except (SyntaxError, ValueError):
        return []


def compiles_to(text: str, code: types.CodeType) -> bool:
    """It doesn't if the file has been edited since it was imported, or if an import hook has rewritten the code.

    pytest's hook is allowed for, since an assert that it has rewritten still means what the text says.
    """
    flags, wanted = code.co_flags & __future__.annotations.compiler_flag, _fingerprint(code)
    is_rewritten = any(asserts.HELPERS in inner.co_names for inner in nested_codes(code))
    modules = asserts.compiled_by_pytest(text, code.co_filename) if is_rewritten else []
    twins = [inner for module in modules for inner in nested_codes(module)] or _compiled(text, flags)
    return any(twin.co_firstlineno == code.co_firstlineno and _fingerprint(twin) == wanted for twin in twins)


def is_code_of(node: ast.AST, statement: ast.stmt, code: types.CodeType) -> bool:
    """Whether `node`, inside the top-level `statement`, compiles to `code`. Moving it to another line tells."""
    far = statement.end_lineno or 0
    moved = ast.increment_lineno(copy.deepcopy(node), far)
    # A deep copy takes what its memo has for an object in the place of that object.
    unit = ast.Module([copy.deepcopy(statement, {id(node): moved})], [])
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    found = [
        twin for twin in nested_codes(compile(unit, "", "exec", flags, dont_inherit=True)) if twin.co_firstlineno > far
    ]
    # Its own code is the last that lies in no other: defaults come before it, and may hold lambdas too.
    inner = {id(nested) for twin in found for nested in nested_codes(twin) if nested is not twin}
    own = [twin for twin in found if id(twin) not in inner][-1:]
    return [_fingerprint(twin) for twin in own] == [_fingerprint(code)]


def def_line(code: types.CodeType, lines: list[str]) -> int:
    """The code starts at its first decorator, which may run over several lines or have comments after it."""
    first = code.co_firstlineno
    if first > len(lines) or not lines[first - 1].lstrip().startswith("@"):
        return first
    numbers = range(first, len(lines) + 1)
    return next((n for n in numbers if lines[n - 1].lstrip().startswith(("def ", "async def ", "class "))), first)


def _doubt(code: types.CodeType, lines: list[str]) -> Doubt | None:
    if not lines:
        if code.co_filename.startswith("<"):
            return Doubt("Python keeps no source for code that isn't in a file or a plain notebook cell")
        return Doubt(f"the source file {'cannot be decoded' if os.path.exists(code.co_filename) else 'is not there'}")
    if not code.co_name.isidentifier():
        return None
    line = def_line(code, lines)
    if code.co_name in unicodedata.normalize("NFKC", "".join(lines[line - 1 : line])):
        return None
    return Doubt("the file has changed since it was imported")


def lines_of(code: types.CodeType, namespace: dict[str, Any] | None = None) -> list[str]:
    """The lines of the file of `code`, or none if it is not where it was. Findings then quote from them."""
    file = code.co_filename
    lines, earlier = lines_on_disk(file, namespace), _read.get(file)
    if earlier and earlier != lines and compiles_to("".join(earlier), code):
        # The file has been edited since we read it, and what runs is still the old text.
        lines = earlier
    _read[file] = lines
    doubt, known = _doubt(code, lines), doubt_at(file, code.co_firstlineno)
    if doubt or (known and not known.quotable and code.co_name.isidentifier()):
        set_doubt(code, doubt)
    return [] if doubt else lines
