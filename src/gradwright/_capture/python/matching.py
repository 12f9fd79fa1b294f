"""The `match` statement, as a chain of `if` statements."""

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._objects.state import MISSING
from ..symbols import both, negate
from .attributes import present
from .builtin_calls import attribute_or
from .generators import Generators

# A pattern of one of these classes takes the subject itself as its one positional argument.
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class Matches(ast.expr):
    """The test of one case."""

    _fields = ("subject", "pattern")
    subject: ast.expr
    pattern: ast.pattern


@functools.lru_cache(maxsize=1024)
def _as_ifs(node: ast.Match) -> list[ast.stmt]:
    name, rest = f"<subject {node.lineno}>", list[ast.stmt]()
    for case in reversed(node.cases):
        test: Any = Matches()
        test.subject, test.pattern = ast.Name(name), case.pattern
        test = test if case.guard is None else ast.BoolOp(ast.And(), [test, case.guard])
        rest = [ast.copy_location(ast.If(test, case.body, rest), case.pattern)]
    return [ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node.subject, lineno=node.lineno), node), *rest]


class Matching(Generators):
    def _Match(self, node: ast.Match) -> list[ast.stmt]:
        return _as_ifs(node)

    def _Matches(self, node: Matches) -> Any:
        bound: dict[str, Any] = {}
        holds = self._fits(node.pattern, self.evaluate(node.subject), bound)
        # Python binds names only if the whole pattern fits, so that can't be left open.
        if bound and (holds := bool(holds)):
            for name, value in bound.items():
                self.store_name(self.frame, name, value)
        return holds

    def _fits(self, pattern: ast.pattern, value: Any, bound: dict[str, Any]) -> Any:
        """Whether `value` fits, which may be symbolic. The names that the pattern captures go into `bound`."""
        method: Callable[..., Any] = getattr(self, f"_{type(pattern).__name__}")
        return method(pattern, value, bound)

    def _all_fit(self, patterns: Sequence[ast.pattern], values: Sequence[Any], bound: dict[str, Any]) -> Any:
        holds: Any = True
        for pattern, value in zip(patterns, values, strict=True):
            holds = holds is not False and value is not MISSING and both(holds, self._fits(pattern, value, bound))
        return holds

    def _MatchValue(self, pattern: ast.MatchValue, value: Any, bound: dict[str, Any]) -> Any:
        return self.truth(self.binary("eq", value, self.evaluate(pattern.value)))

    def _MatchSingleton(self, pattern: ast.MatchSingleton, value: Any, bound: dict[str, Any]) -> Any:
        return self.identical(value, pattern.value)

    def _MatchAs(self, pattern: ast.MatchAs | ast.MatchStar, value: Any, bound: dict[str, Any]) -> Any:
        if pattern.name is not None:
            bound[pattern.name] = value
        inner = getattr(pattern, "pattern", None)
        return inner is None or self._fits(inner, value, bound)

    _MatchStar = _MatchAs

    def _MatchOr(self, pattern: ast.MatchOr, value: Any, bound: dict[str, Any]) -> Any:
        fails: Any = True
        for choice in pattern.patterns:
            own: dict[str, Any] = {}
            holds = fails is not False and self._fits(choice, value, own)
            if own and (holds := bool(holds)):
                bound.update(own)
            fails = both(fails, negate(holds))
        return negate(fails)

    def _MatchSequence(self, pattern: ast.MatchSequence, value: Any, bound: dict[str, Any]) -> Any:
        value, count = present(value), len(pattern.patterns)
        if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray):
            return False
        items = self.unpack(value)
        star = next((i for i, part in enumerate(pattern.patterns) if isinstance(part, ast.MatchStar)), None)
        if star is not None and len(items) >= count - 1:
            stop = len(items) - (count - 1 - star)
            items[star:stop] = [items[star:stop]]
        return len(items) == count and self._all_fit(pattern.patterns, items, bound)

    def _MatchMapping(self, pattern: ast.MatchMapping, value: Any, bound: dict[str, Any]) -> Any:
        if not isinstance(value, Mapping):
            return False
        keys, get = self.items(pattern.keys), self.load_attribute(value, "get")
        if pattern.rest is not None:
            bound[pattern.rest] = {key: item for key, item in self.natively(dict, value).items() if key not in keys}
        return self._all_fit(pattern.patterns, [self.call(get, [key, MISSING], {}) for key in keys], bound)

    def _MatchClass(self, pattern: ast.MatchClass, value: Any, bound: dict[str, Any]) -> Any:
        cls, count = self.evaluate(pattern.cls), len(pattern.patterns)
        if not self.call(isinstance, [value, cls], {}):
            return False
        takes_itself = issubclass(cls, _SELF_MATCHING) and not hasattr(cls, "__match_args__")
        names = () if takes_itself else getattr(cls, "__match_args__", ())
        if count > (1 if takes_itself else len(names)):
            raise TypeError(f"{cls.__name__}() accepts fewer than {count} positional sub-patterns")
        values = [attribute_or(self, value, name, MISSING) for name in (*names[:count], *pattern.kwd_attrs)]
        values = [value] * count + values if takes_itself else values
        return self._all_fit([*pattern.patterns, *pattern.kwd_patterns], values, bound)
