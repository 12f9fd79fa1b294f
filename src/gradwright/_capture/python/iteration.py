"""The built-in functions that make or consume iterables. They are handlers, as in `builtin_calls`."""

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir.effects import has_effect
from ..._ir.graph import Guard, If, Kind, Prim
from ..._ir.primitives import COMPARISONS
from ..policy import Fork
from ..sequences import SymIter, SymList, SymSeq
from ..symbols import Sym, both, extreme, negate, number_kind, usable
from ..tensors import functions
from . import stand_ins
from .attributes import Attributes, present, python_method
from .iterators import Consumer, is_iterator

# `all` and `any` nest this many branches, and put further ones in a row.
_MAX_NESTED = 16
# They follow an iterator this far beyond the item that settles the example, in case it has no end.
_MAX_BEYOND = 256
# Primitives that have a result whatever their operands are.
_TOTAL = frozenset((*COMPARISONS, "not", "and", "or", "add", "sub", "mul", "min", "max", "float", "sizes", "numel"))
_END = object()


def staged_iterable(m: Attributes, value: Any) -> SymIter | None:
    """`value` as a length and a way to get each item, if it has those."""
    if type(value) is SymIter:
        return value
    if isinstance(value, torch.Tensor):
        if m.recorder.example(value).dim() == 0 and int(m.recorder.fact("dim", value)) == 0:
            raise TypeError("a 0-d tensor has no length, and can't be iterated over")
        return functions.rows(m.recorder, value)
    if type(value) is SymList:
        return value.indexed()
    if type(value) is SymSeq and value.value.kind is Kind.TENSORS:
        return SymIter(value.length(), value.__getitem__)
    if type(value) is range:
        return SymIter(len(value), lambda index: _affine(value.start, index, value.step))
    return m.iterators.indexed(value)


def _of_open_length(m: Attributes, value: Any) -> SymIter | None:
    indexed = staged_iterable(m, value)
    return indexed if indexed is not None and type(indexed.length) is Sym else None


def _unguarded(value: Any, indexed: SymIter) -> Any:
    """What to make a real iterator from, so that its length is fixed only if it is advanced."""
    return indexed if isinstance(value, torch.Tensor) or type(value) is SymSeq else value


def _affine(start: Any, index: Any, step: int) -> Any:
    offset = index if step == 1 else index * step
    return offset if type(start) is int and start == 0 else start + offset


def _range(m: Attributes, *bounds: Any) -> Any:
    numbers = [m.number(bound, "__index__") for bound in bounds]
    if not any(type(number) is Sym for number in numbers) or Kind.FLOAT in map(number_kind, numbers):
        return range(*numbers)
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    step = range(0, 0, operator.index(step)).step
    if len(numbers) == 1:
        return SymIter(stop, lambda index: index, clamped=False)
    return SymIter(extreme("max", -((start - stop) // step), 0), lambda index: _affine(start, index, step))


def _enumerate(m: Attributes, iterable: Any, start: Any = 0) -> Any:
    inner = _of_open_length(m, iterable)
    if inner is None:
        is_generator = m.iterators.pushable(iterable) is not None and type(start) is int
        return m.interpret_stand_in(stand_ins.numbered, iterable, start) if is_generator else NotImplemented
    indexed = SymIter(inner.count(), lambda index: (_affine(start, index, 1), inner.item(index)))
    numbers = (_affine(start, index, 1) for index in itertools.count())
    return m.iterators.index(zip(numbers, _unguarded(iterable, inner), strict=False), indexed, [iterable])


def _zip(m: Attributes, *iterables: Any, strict: bool = False) -> Any:
    parts = [part for iterable in iterables if (part := staged_iterable(m, iterable)) is not None]
    if strict or len(parts) < len(iterables) or not any(type(part.length) is Sym for part in parts):
        return NotImplemented

    def item(index: Any) -> tuple[Any, ...]:
        pairs = zip(iterables[:-1], parts[:-1], strict=True)
        first = [_idly(m, part, index) if is_iterator(iterable) else part.item(index) for iterable, part in pairs]
        return (*first, parts[-1].item(index))

    indexed = SymIter(extreme("min", *(part.count() for part in parts)), item)
    return m.iterators.index(zip(*map(_unguarded, iterables, parts), strict=False), indexed, iterables)


def _idly(m: Attributes, part: SymIter, index: Any) -> Any:
    """An item that must have no effect: `zip` may take one more from this part than a staged loop does."""
    nodes, before = m.recorder.scopes[-1].block.nodes, m.stager.snapshot()
    count = len(nodes)
    item = part.item(index)
    if before.changes() or any(has_effect(node) and not isinstance(node, Guard) for node in nodes[count:]):
        m.unstage()
    return item


def _reversed(m: Attributes, iterable: Any) -> Any:
    inner = None if type(iterable) is range or is_iterator(iterable) else staged_iterable(m, iterable)
    if inner is None:
        return NotImplemented
    indexed = SymIter(inner.count(), lambda index: inner.item(inner.length - 1 - index))
    return m.iterators.index(iter(indexed), indexed, [])


def _each(stand_in: Any, m: Attributes, function: Any, *iterables: Any, **options: Any) -> Any:
    """`map` or `filter`. Python's own would run the user's function unseen."""
    is_python = type(function) in (types.FunctionType, types.MethodType, functools.partial)
    if options or not iterables or not (is_python or python_method(function, "__call__")):
        return NotImplemented
    if len(iterables) == 1:
        items = present(iterables[0])
        # Python calls `iter` at once.
        is_staged = staged_iterable(m, items) is not None or m.iterators.get(items) is not None
        return m.interpret_stand_in(stand_in, function, items if is_staged else m.natively(iter, items))
    is_map = stand_in is stand_ins.mapped
    return (
        m.interpret_stand_in(stand_ins.mapped_together, function, m.call(zip, iterables, {}))
        if is_map
        else NotImplemented
    )


def _len(m: Attributes, value: Any) -> Any:
    value = present(value)
    if type(value) is SymSeq and value.value.kind is Kind.INTS:
        return len(value)
    if not is_iterator(value) and (inner := staged_iterable(m, value)) is not None:
        return inner.count()
    method = python_method(value, "__len__")
    return m.call(method, [value], {}) if method else NotImplemented


def _listing(kind: type, m: Attributes, *args: Any) -> Any:
    if len(args) != 1 or m.iterators.pushable(args[0]) is None:
        return NotImplemented
    items = m.listed(args[0])
    return items if kind is list else tuple(items)


def _for_each(m: Attributes, iterable: Any, consume: Consumer) -> None:
    if (generator := m.iterators.pushable(iterable)) is not None:
        m.iterators.push(generator, consume)
    else:
        items = m.natively(iter, iterable)
        while (item := m.natively(next, items, _END)) is not _END:
            consume(item)


def _fold(function: Callable[..., Any], m: Attributes, iterable: Any, /, start: Any = _END) -> Any:
    """`sum` or `math.prod`."""
    name, first = "add" if function is sum else "mul", function(()) if start is _END else start
    if function is sum and not m.iterators.pushable(iterable) and _of_open_length(m, iterable) is not None:
        return m.interpret_stand_in(stand_ins.total, iterable, first)
    total, scope, plain = types.CellType(first), m.recorder.scopes[-1], []

    def consume(item: Any) -> None:
        total.cell_contents = m.binary(name, usable(total.cell_contents), usable(item))
        plain.append(item if type(item) in (int, float, bool) and m.recorder.scopes[-1] is scope else None)

    with m.rooted(total):
        _for_each(m, present(iterable), consume)
    # From Python 3.12, `sum` rounds less than adding one by one does.
    is_plain = type(total.cell_contents) is float and type(first) in (int, float) and None not in plain
    return function(plain, start=first) if is_plain else usable(total.cell_contents)


class _All:
    """The result of `all`, which stops at the first item that fails. Each item after a symbolic one is in a branch."""

    def __init__(self, m: Attributes, items: Any, test: Callable[[Any], Any]) -> None:
        self.m, self.items, self.test = m, items, test
        self.fork, self.exhausted = Fork(m.location()), False
        # Whether an item of the example has failed, and how many have been taken since.
        self.settled, self.beyond = False, 0

    def rest(self, depth: int = 0) -> Any:
        holds: Any = True
        while holds is True and not self.exhausted:
            holds = self._next()
        if type(holds) is not Sym:
            return holds
        if depth < _MAX_NESTED:
            return self._and(holds, lambda: self.rest(depth + 1))
        with self.m.iterators.in_a_row() as follow:
            while holds is not False and not self.exhausted:
                holds = self._and(holds, lambda: follow() or self._next())
        return holds

    def _next(self) -> Any:
        self.beyond += self.settled
        if self.beyond > _MAX_BEYOND:
            raise OverflowError("this iterator may have no end")
        item = self.m.natively(next, self.items, _END)
        self.exhausted = item is _END
        holds = self.exhausted or self.test(item)
        return bool(holds) if self.m.recorder.policy.is_frozen(self.fork) else holds

    def _and(self, holds: Any, then: Callable[[], Any]) -> Any:
        if type(holds) is not Sym:
            return then()
        self.settled |= not holds.example
        nodes = self.m.recorder.scopes[-1].block.nodes
        result = self.m.stager.branch(self.fork, holds, then, lambda: False)
        node = nodes[-1]
        if type(result) is Sym and isinstance(node, If) and node.results == [result.value] and _is_total(node):
            # Without the branch, an exported graph needs no guard on which item decided.
            conjunction = Prim((node.args[0], node.then.results[0]), node.results, node.location, "and")
            nodes[-1:] = [*node.then.nodes, conjunction]
        return result


def _is_total(branch: If) -> bool:
    def is_total(node: Any) -> bool:
        divides = isinstance(node, Prim) and node.name in ("mod", "floordiv") and type(node.args[1]) is int
        return isinstance(node, Prim) and (node.name in _TOTAL or (divides and node.args[1] > 0))

    return all(map(is_total, branch.then.nodes))


def _all(m: Attributes, iterable: Any, /, *, wanted: bool = True) -> Any:
    def test(item: Any) -> Any:
        return m.truth(item) if wanted else negate(m.truth(item))

    iterable = present(iterable)
    if not isinstance(iterable, list | tuple | torch.Tensor):
        return _All(m, m.natively(iter, iterable), test).rest()
    holds: Any = True
    for item in m.natively(list, iterable):
        holds = holds is not False and both(holds, test(item))
    return holds


HANDLERS: Sequence[tuple[Any, Callable[..., Any]]] = [
    (range, _range),
    (enumerate, _enumerate),
    (zip, _zip),
    (reversed, _reversed),
    (map, functools.partial(_each, stand_ins.mapped)),
    (filter, functools.partial(_each, stand_ins.filtered)),
    (len, _len),
    *((kind, functools.partial(_listing, kind)) for kind in (list, tuple)),
    *((function, functools.partial(_fold, function)) for function in (sum, math.prod)),
    (all, _all),
    (any, lambda m, iterable: negate(_all(m, iterable, wanted=False))),
]
