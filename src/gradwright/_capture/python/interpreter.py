"""Runs functions and their loops."""

import ast
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from ..._findings import codes
from ..policy import Site, Staging
from ..sequences import SymIter
from ..symbols import Sym, both, usable
from .attributes import present
from .builtin_calls import staged_iterable
from .calls import bind_arguments
from .machine import Frame, OpenLoop
from .source import Source, own_nodes
from .statements import END_OF_FUNCTION, END_OF_ITERATION, Exit, Jump, Signal, Statements

# A loop of a known length is unrolled up to here, which lets its iterations fuse.
MAX_UNROLLED = 16
MAX_ITERATIONS = 1_000_000
_Loop = ast.For | ast.While
_Outcome = Signal | list[ast.stmt] | None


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


class Interpreter(Statements):
    def interpret(
        self, function: types.FunctionType, source: Source, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        code = function.__code__
        if function not in self.made:
            self.world.add(function)
        cells = {name: types.CellType() for name in (*code.co_varnames, *code.co_cellvars)}
        cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, value in bind_arguments(function, args, kwargs).items():
            self.name_value(value, name)
            cells[name] = types.CellType(value)
        frame = Frame(function, cells, source.globals, source.node.lineno)
        self.frames.append(frame)
        try:
            signal = self.execute(source.body, END_OF_FUNCTION)
        except Exception as error:
            vars(error).setdefault("raised_at", self.location())
            raise
        finally:
            self.frames.pop()
        assert signal is not None
        return iter(frame.yielded) if source.is_generator else signal.value

    def _While(self, node: ast.While) -> _Outcome:
        site, policy = Site(node, is_loop=True), self.recorder.policy
        possible = policy.level(site) is not Staging.FROZEN

        def test() -> Any:
            self.frame.line = node.lineno
            return self.condition(node.test)

        for _ in range(MAX_ITERATIONS):
            running = test()
            if possible and (type(running) is Sym or (running and site in policy.forced)):
                return self._stage(node, running, lambda: None, test)
            if not running:
                return node.orelse
            if (signal := self._unrolled(node, possible)) is not None:
                return signal if signal.jump is Jump.RETURN else None
        raise self.recorder.stop(codes.TOO_LARGE, f"this loop runs more than {MAX_ITERATIONS:,} times")

    def _For(self, node: ast.For) -> _Outcome:
        site, policy = Site(node, is_loop=True), self.recorder.policy
        iterable = present(self.evaluate(node.iter))
        self.frame.line = node.lineno
        indexed = staged_iterable(self, iterable)
        possible = indexed is not None and policy.level(site) is not Staging.FROZEN
        if indexed is not None and possible:
            longest = 0 if site in policy.forced else MAX_UNROLLED
            if (type(indexed.length) is Sym or indexed.length > longest) and indexed.take():
                return self._stage_for(node, indexed)
        if hasattr(iterable, "__next__") and iterable in self.world:
            self.outside_write("this iterator")
            return None
        items = self.natively(iter, iterable if indexed is None or type(iterable) is range else indexed)
        while (item := self.natively(next, items, self)) is not self:
            self.assign(node.target, usable(item))
            if (signal := self._unrolled(node, possible and site not in policy.forced)) is not None:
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
        signal = self._iterate(node, node.body, OpenLoop(Site(node, is_loop=True), False, stageable))
        return None if signal.jump is Jump.LEAVE and signal.value == 0 else signal

    def _stage_for(self, node: ast.For, indexed: SymIter) -> _Outcome:
        counter = [0]

        def start() -> None:
            self.name_value(counter[0], "index")
            self.assign(node.target, indexed.item(counter[0]))
            counter[0] += 1

        def test() -> Any:
            return indexed.length > counter[0]

        self.roots.append(counter)
        try:
            return self._stage(node, test(), start, test)
        finally:
            self.roots.pop()

    def _stage(self, node: _Loop, running: Any, start: Callable[[], None], test: Callable[[], Any]) -> _Outcome:
        """`start` begins an iteration, and `test` says whether there is another. The result is what runs next."""
        site, variable, policy = Site(node, is_loop=True), _exit_variable(node), self.recorder.policy
        body, exits = _with_exits(node)
        self.store_name(self.frame, variable, 0)

        def step() -> Any:
            start()
            signal = self._iterate(node, body, OpenLoop(site, staged=True))
            if signal.jump is Jump.RETURN:
                raise policy.give_up(site, entirely=True)
            self.store_name(self.frame, variable, signal.value)
            if isinstance(node, ast.For):
                return both(signal.value == 0, test())
            return self.choose(node.test, signal.value == 0, test, lambda: False)

        if policy.level(site) is Staging.PEELED:
            running = bool(running) and step()
        if running is not False:
            self.stager.loop(site, running, step)
        endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
        breaks = any(type(child) is ast.Break for child in own_nodes(node))
        after: list[ast.stmt] = [_exit_test(node, code) for code in range(2, len(exits) + 2)]
        if endless and exits and not breaks:
            return [*after[:-1], *exits[-1]]
        return [*after, _exit_test(node, 0)] if node.orelse else after
