"""Runs loops, or stages them."""

import ast
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._findings import codes
from ..._ir.primitives import INT_LIMIT
from ..policy import Fork, Staging
from ..ranges import range_of, set_range
from ..sequences import SymIter
from ..symbols import Sym, both, usable
from .attributes import present
from .handlers import Handlers
from .iteration import staged_iterable
from .iterators import is_iterator
from .machine import OpenLoop
from .source import own_nodes
from .statements import END_OF_ITERATION, Exit, Jump, Signal

MAX_ITERATIONS = 200_000
_Loop = ast.For | ast.While
_Outcome = Signal | list[ast.stmt] | None
_END = object()


@functools.lru_cache(maxsize=4096)
def _with_exits(node: _Loop) -> tuple[list[ast.stmt], list[list[ast.stmt]]]:
    """The loop's body, with each `if` side that ends in `return` cut out to run after the loop, and those sides.

    Their codes count from 2, after 0 for running to the end and 1 for `break`.
    """
    exits: list[list[ast.stmt]] = []

    def cut(statements: list[ast.stmt], whole: bool) -> list[ast.stmt]:
        leaves = any(isinstance(n, ast.Break | ast.Continue) for s in statements for n in (s, *own_nodes(s)))
        if statements and isinstance(statements[-1], ast.Return):
            start = 0 if whole and not leaves else len(statements) - 1
            exits.append(statements[start:])
            jump = ast.copy_location(Exit(), statements[start])
            jump.code = len(exits) + 1
            statements = [*statements[:start], jump]
        result = []
        for statement in statements:
            if isinstance(statement, ast.If) and any(isinstance(n, ast.Return) for n in own_nodes(statement)):
                statement = copy.copy(statement)
                statement.body, statement.orelse = cut(statement.body, True), cut(statement.orelse, True)
            result.append(statement)
        return result

    return cut(node.body, False), exits


@functools.lru_cache(maxsize=4096)
def _exit_test(node: _Loop, code: int) -> ast.If:
    """One node per exit, so that the policy recognises it in each attempt."""
    test = ast.Compare(ast.Name(_exit_variable(node)), [ast.Eq()], [ast.Constant(code)])
    body = _with_exits(node)[1][code - 2] if code else node.orelse
    return ast.fix_missing_locations(ast.copy_location(ast.If(test, body, []), node))


def _exit_variable(node: _Loop) -> str:
    return f"<exit {node.lineno}>"


@functools.lru_cache(maxsize=4096)
def _takes_every_item(node: ast.For) -> bool:
    inner = (child for statement in node.body for child in (statement, *own_nodes(statement)))
    return not any(isinstance(child, ast.Break | ast.Return) for child in inner)


class Loops(Handlers):
    # A loop of a known length is unrolled up to here, which lets its iterations fuse.
    max_unrolled = 16

    def laps(self, iterable: Any = None) -> Iterator[int]:
        """Counts the iterations of a loop over `iterable`, and refuses one that seems to have no end."""
        limit = MAX_ITERATIONS + (len(iterable) if type(iterable) in (list, tuple) else 0)
        yield from range(limit)
        advice = "See that it ends, or compute its result once, outside."
        raise self.recorder.stop(codes.TOO_LARGE, f"this loop runs more than {limit:,} times", advice)

    def iterator_of(self, iterable: Any) -> Any:
        is_tensor = isinstance(iterable, torch.Tensor)
        return self.natively(iter, staged_iterable(self, iterable) if is_tensor else iterable)

    def next_into(self, target: ast.expr, items: Any) -> bool:
        """Assign the next of `items` to `target`, if there is one."""
        item = self.natively(next, items, _END)
        if item is not _END:
            self.assign(target, usable(item))
        return item is not _END

    def _While(self, node: ast.While) -> _Outcome:
        fork, policy = Fork(node, is_loop=True), self.recorder.policy
        possible = not policy.is_frozen(fork)

        def test() -> Any:
            self.frame.line = node.lineno
            return self.condition(node.test)

        for _ in self.laps():
            running = test()
            if possible and (type(running) is Sym or (running and fork in policy.forced)):
                return self._stage(node, running, lambda: None, test)
            if not running:
                break
            if (signal := self._unrolled(node, possible)) is not None:
                return signal if signal.jump is Jump.RETURN else None
        return node.orelse

    def _For(self, node: ast.For) -> _Outcome:
        fork, policy = Fork(node, is_loop=True), self.recorder.policy
        iterable = present(self.evaluate(node.iter))
        self.frame.line = node.lineno
        if _takes_every_item(node) and (generator := self.iterators.pushable(iterable)) is not None:

            def consume(item: Any) -> None:
                self.assign(node.target, usable(item))
                self._unrolled(node, stageable=False)

            self.iterators.push(generator, consume)
            return node.orelse
        indexed = staged_iterable(self, iterable)
        possible = indexed is not None and not policy.is_frozen(fork)
        if indexed is not None and possible:
            longest = 0 if fork in policy.forced else self.max_unrolled
            if type(indexed.length) is Sym or indexed.length > longest:
                if is_iterator(iterable):
                    self.iterators.take(iterable, fork)
                return self._stage_for(node, indexed)
        items = self.iterator_of(iterable)
        for _ in self.laps(iterable):
            if not self.next_into(node.target, items):
                break
            if (signal := self._unrolled(node, possible and fork not in policy.forced)) is not None:
                return signal if signal.jump is Jump.RETURN else None
        return node.orelse

    def _iterate(self, node: _Loop, body: list[ast.stmt], loop: OpenLoop) -> Signal:
        frame = self.frame
        frame.loops.append(loop)
        try:
            signal = self.execute(body, END_OF_ITERATION)
        finally:
            frame.loops.pop()
        frame.line = node.lineno
        return signal or END_OF_ITERATION

    def _unrolled(self, node: _Loop, stageable: bool) -> Signal | None:
        """Run the body once, as Python would. The result is None if the loop goes on."""
        signal = self._iterate(node, node.body, OpenLoop(Fork(node, is_loop=True), False, stageable))
        return None if signal.jump is Jump.LEAVE and signal.value == 0 else signal

    def _stage_for(self, node: ast.For, indexed: SymIter) -> _Outcome:
        counter: list[Any] = [0]
        longest = max(range_of(self.recorder, self.recorder.arg(indexed.length)).high, 0)

        def start() -> None:
            self.name_value(counter[0], "index")
            if type(counter[0]) is Sym:
                set_range(counter[0].value, 0, min(longest, INT_LIMIT - 2))
            self.assign(node.target, indexed.item(counter[0]))
            counter[0] += 1

        def test() -> Any:
            return indexed.length > counter[0]

        with self.rooted(counter):
            return self._stage(node, test(), start, test)

    def _stage(self, node: _Loop, running: Any, start: Callable[[], None], test: Callable[[], Any]) -> _Outcome:
        """`start` begins an iteration, and `test` says whether there is another. The result is what runs next."""
        fork, variable, policy = Fork(node, is_loop=True), _exit_variable(node), self.recorder.policy
        body, exits = _with_exits(node)
        self.store_name(self.frame, variable, 0)

        def step() -> Any:
            start()
            signal = self._iterate(node, body, OpenLoop(fork, staged=True))
            if signal.jump is Jump.RETURN:
                raise policy.give_up(fork, entirely=True)
            self.store_name(self.frame, variable, signal.value)
            if isinstance(node, ast.For):
                return both(signal.value == 0, test())
            return self.choose(node.test, signal.value == 0, test, lambda: False)

        if policy.level(fork) is Staging.PEELED:
            running = bool(running) and step()
        if running is not False:
            self.stager.loop(fork, running, step)
        endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
        breaks = any(type(child) is ast.Break for child in own_nodes(node))
        after: list[ast.stmt] = [_exit_test(node, code) for code in range(2, len(exits) + 2)]
        if endless and exits and not breaks:
            return [*after[:-1], *exits[-1]]
        return [*after, _exit_test(node, 0)] if node.orelse else after
