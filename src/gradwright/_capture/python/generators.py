"""Generators and comprehensions.

A generator is a real one, which runs the interpreter up to the next `yield` whenever anyone asks it for an item. No
staged branch or loop can be left open at that point. So where a consumer is sure to take every item, the generator is
instead run as a function, in which `yield` calls the consumer. Their effects interleave in the same order.
"""

import ast
import contextlib
import functools
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..._objects.trees import tensors_in
from ..policy import Fork
from ..sequences import SymIter
from ..symbols import Sym, usable
from .attributes import present
from .iteration import staged_iterable
from .iterators import Consumer
from .loops import Loops
from .machine import Frame, OpenLoop
from .source import Comprehension, own_nodes, targets_of
from .statements import END_OF_FUNCTION, Jump, Signal

_SOURCE = "<source>"
_Producer = Generator[Any, None, Signal | None]


@functools.lru_cache(maxsize=4096)
def _as_loop(node: Comprehension) -> ast.stmt:
    """A comprehension as a loop that yields its items."""
    item = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    body: ast.stmt = ast.Expr(ast.Yield(item))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = ast.If(test, [body], [])
        source = ast.Name(_SOURCE) if clause is node.generators[0] else clause.iter
        body = ast.For(clause.target, source, [body], [])
    return ast.fix_missing_locations(ast.copy_location(body, node))


@functools.lru_cache(maxsize=4096)
def _yields(node: ast.stmt) -> bool:
    return not isinstance(node, ast.FunctionDef) and any(isinstance(child, ast.Yield) for child in own_nodes(node))


@contextlib.contextmanager
def _as_in_a_generator(passing: list[StopIteration]) -> Iterator[None]:
    """Python lets no StopIteration out of a generator. Those in `passing` come from its consumer."""
    try:
        yield
    except StopIteration as stop:
        if stop in passing:
            raise
        raise RuntimeError("generator raised StopIteration") from stop


class Generators(Loops):
    def generator(self, frame: Frame, node: ast.AST, body: list[ast.stmt], state: list[types.CellType]) -> Any:
        """A generator that runs `body` in `frame`. Staged code may change it, or what it sees, through `state`."""
        producer = self._produce(body)

        def pull() -> Iterator[Any]:
            try:
                while True:
                    with self.recorder.watch(False), self.entered(frame):
                        self.iterators.advance(made)
                        item = next(producer, frame)
                        if item is frame:
                            return
                        self.world.hand_out(made, item)
                    yield item
            finally:
                self.suspended.pop(frame, None)

        def push(consume: Consumer) -> None:
            consumer, passing = self.frame, []

            def hand_over(item: Any) -> None:
                if not tensors_in(item):
                    self._unroll(frame)
                try:
                    with self.entered(consumer):
                        consume(item)
                except StopIteration as stop:
                    passing.append(stop)
                    raise

            frame.consume = hand_over
            with _as_in_a_generator(passing), self.entered(frame):
                self.execute(body, END_OF_FUNCTION)
            del self.suspended[frame]

        made = pull()
        tracked = self.iterators.track(made)
        tracked.origin, tracked.push = Fork(node), push
        self.suspended[frame] = state
        return made

    def _unroll(self, frame: Frame) -> None:
        """Numbers that come out of a staged loop would count as data, where they may be constants or sizes."""
        for loop in frame.loops:
            if loop.staged:
                raise self.recorder.policy.give_up(loop.fork, entirely=True)

    def _Yield(self, node: ast.Yield) -> None:
        assert self.frame.consume is not None
        self.frame.consume(node.value and self.evaluate(node.value))

    def _produce(self, statements: list[ast.stmt]) -> _Producer:
        """As `execute`, but it stops at each `yield`. A decision that leads to one is taken as in the example."""
        for node in statements:
            self.frame.line, signal = node.lineno, None
            if not _yields(node):
                signal = self.execute([node])
            elif isinstance(node, ast.If):
                signal = yield from self._produce(node.body if self.condition(node.test) else node.orelse)
            elif isinstance(node, ast.For | ast.While):
                signal = yield from self._produce_loop(node)
            else:
                assert isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield)
                yield node.value.value and self.evaluate(node.value.value)
            if signal is not None:
                return signal
        return None

    def _produce_loop(self, node: ast.For | ast.While) -> _Producer:
        frame = self.frame
        iterable = present(self.evaluate(node.iter)) if isinstance(node, ast.For) else None
        items = self.iterator_of(iterable) if isinstance(node, ast.For) else None
        for _ in self.laps(iterable):
            frame.line = node.lineno
            if not (self.next_into(node.target, items) if isinstance(node, ast.For) else self.condition(node.test)):
                break
            frame.loops.append(OpenLoop(Fork(node, is_loop=True), staged=False))
            signal = yield from self._produce(node.body)
            frame.loops.pop()
            if signal is not None and (signal.jump is Jump.RETURN or signal.value != 0):
                return signal if signal.jump is Jump.RETURN else None
        return (yield from self._produce(node.orelse))

    def listed(self, iterable: Any) -> Any:
        tracked = self.iterators.pushable(iterable)
        if tracked is None or tracked.origin is None:
            return self.natively(list, iterable)
        return self._collected(tracked.origin.node, functools.partial(self.iterators.push, tracked))

    def _collected(self, origin: Any, produce: Callable[[Consumer], None]) -> Any:
        items = self.new_list(origin, [])
        with self.rooted(items):
            produce(items.append)
        return items

    def _scope_of(self, node: Comprehension, outer: Frame, source: Any) -> Frame:
        own = {name: types.CellType() for name in targets_of(node)}
        cells = {**outer.cells, **own, _SOURCE: types.CellType(source)}
        return Frame(outer.function, cells, outer.declared_global.difference(own), node.lineno)

    def _ListComp(self, node: Comprehension) -> Any:
        frame = self._scope_of(node, self.frame, self.evaluate(node.generators[0].iter))

        def produce(consume: Consumer) -> None:
            frame.consume = consume
            with self.entered(frame):
                self.execute([_as_loop(node)])

        return self._collected(node, produce)

    def _SetComp(self, node: ast.SetComp) -> Any:
        return self.natively(set, self._ListComp(node))

    def _DictComp(self, node: ast.DictComp) -> Any:
        return self.natively(dict, self._ListComp(node))

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        outer, (first, *others) = self.frame, node.generators
        source = present(self.evaluate(first.iter))
        indexed = staged_iterable(self, source)
        # Python calls `iter` on the outermost iterable at once.
        if indexed is None and self.iterators.get(source) is None:
            source = self.natively(iter, source)
        frame = self._scope_of(node, outer, source)
        made = self.generator(frame, node, [_as_loop(node)], list(outer.cells.values()))
        if indexed is not None and type(indexed.length) is Sym and not others and not first.ifs:

            def item(index: Any) -> Any:
                taken = usable(indexed.item(index))
                with _as_in_a_generator([]), self.entered(self._scope_of(node, outer, None)):
                    self.assign(first.target, taken)
                    value = self.evaluate(node.elt)
                if not tensors_in(value):
                    self.unstage()
                return value

            self.iterators.index(made, SymIter(indexed.count(), item), [source])
        return made
