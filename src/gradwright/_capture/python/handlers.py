"""Executes `try` and `with`, whose code may run because of an error."""

import ast
import builtins
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._findings import codes
from ..._objects.functions import in_torch
from ..._objects.state import MISSING
from ..errors import facts_of
from ..policy import Outdated, Restart
from ..recorder import Refused
from .builtin_calls import Mode, as_mode
from .catching import catches_operators, jumps, only_raises, suppressed_by
from .source import Source, context_source_of
from .statements import Signal, Statements

_FROM_GENERATOR: type = type(contextlib.contextmanager(iter)(()))


def _is_abort(error: BaseException) -> bool:
    """Whether `error` ends the recording, and is none that the user's code would meet in eager."""
    is_interrupt = isinstance(error, KeyboardInterrupt) and not facts_of(error).by_statement
    return is_interrupt or isinstance(error, Restart | Refused | Outdated)


class Handlers(Statements):
    @contextlib.contextmanager
    def _catching(self, kinds: Sequence[Any]) -> Iterator[None]:
        """Around the body of a statement that goes on after errors of these classes."""
        where, nodes = self.location(), self.recorder.scopes[-1].block.nodes
        count = len(nodes)
        self.catchers.append(self.recorder.speculating)
        try:
            yield
        finally:
            self.catchers.pop()
            if kinds:
                self.assume_no_error(nodes[count:], where, catches_operators=catches_operators(kinds))

    def _survived(self, node: ast.Try) -> list[Any]:
        """The classes that its handlers go on after. Python evaluates them only for an error, so we just look."""
        kinds: list[Any] = []
        for handler in node.handlers:
            parts = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
            for part in [] if only_raises(handler) else parts:
                name = part.id if isinstance(part, ast.Name) else ""
                is_shadowed = name in self.frame.cells or name in self.frame.function.__globals__
                kinds.append(BaseException if is_shadowed else getattr(builtins, name, BaseException))
        return kinds

    def _clean_up(self, action: Callable[[], Any]) -> None:
        """The recording is given up, but a lock must still be released, or a setting put back."""
        findings = list(self.recorder.findings)
        with contextlib.suppress(Exception, Restart, Refused):
            action()
        self.recorder.findings[:] = findings

    def _With(self, node: ast.With, position: int = 0) -> Signal | None:
        if position == len(node.items):
            return self.execute(node.body)
        item, recorder = node.items[position], self.recorder

        def body(entered: Any) -> Signal | None:
            if item.optional_vars is not None:
                self.assign(item.optional_vars, entered)
            return self._With(node, position + 1)

        manager = as_mode(self, self.evaluate(item.context_expr))
        if type(manager) is Mode:
            before = recorder.grad_mode
            recorder.grad_mode = manager.grad if manager.sets_grad else before
            try:
                return body(None)
            finally:
                recorder.grad_mode = before if manager.sets_grad else recorder.grad_mode
        kind = type(manager)
        function = getattr(manager, "func", None) if kind is _FROM_GENERATOR else None
        if type(function) is types.FunctionType:
            if not in_torch(function.__code__) and (source := context_source_of(function)) is not None:
                return self._at_the_yield(manager, source, body)
            # PyTorch's own choose among kernels. A file is free to choose again, and is verified.
            if not self.is_shipping:
                raise recorder.stop(codes.CONSTRUCT, f"{function.__name__}() may change a setting of PyTorch's")
        if not (hasattr(kind, "__enter__") and hasattr(kind, "__exit__")):
            raise TypeError(f"{kind.__name__!r} object does not support the context manager protocol")

        def leave(error: BaseException | None) -> Any:
            self.frame.line = node.lineno
            details = [None] * 3 if error is None else [type(error), error, error.__traceback__]
            return self.call(self.class_member(kind, "__exit__"), [manager, *details], {})

        entered = self.call(self.class_member(kind, "__enter__"), [manager], {})
        try:
            with self._catching(suppressed_by(manager)):
                signal = body(entered)
        except BaseException as error:
            if _is_abort(error):
                self._clean_up(functools.partial(leave, error))
                raise
            if not self.truth(leave(error)):
                raise
            self.recovered(error)
            return None
        leave(None)
        return signal

    def _at_the_yield(self, manager: Any, source: Source, body: Callable[[Any], Signal | None]) -> Signal | None:
        """Runs the generator of a `contextmanager`, with the `body` of the statement in the place of its `yield`."""
        outer, depth, signals = self.frame, len(self.recorder.scopes), list[Signal | None]()

        def consume(entered: Any) -> None:
            self.unstage(depth)
            if signals:
                raise RuntimeError("generator didn't stop")
            signals.append(None)
            with self.entered(outer):
                signals[0] = body(entered)

        self.interpret(manager.func, source, manager.args, manager.kwds, consume)
        if not signals:
            raise RuntimeError("generator didn't yield")
        return signals[0]

    def _Try(self, node: ast.Try) -> Signal | None:
        try:
            with self._catching([BaseException]) if jumps(node.finalbody) else contextlib.nullcontext():
                signal = self._try_except(node)
        except BaseException as error:
            if _is_abort(error):
                self._clean_up(lambda: self.execute(node.finalbody))
                raise
            if (final := self.execute(node.finalbody)) is None:
                raise
            self.recovered(error)
            return final
        return self.execute(node.finalbody) or signal

    def _try_except(self, node: ast.Try) -> Signal | None:
        try:
            with self._catching(self._survived(node)) if node.handlers else contextlib.nullcontext():
                signal = self.execute(node.body)
        except BaseException as error:
            for handler in [] if _is_abort(error) else node.handlers:
                if handler.type is None or _catches(self.evaluate(handler.type), error):
                    return self._handle(handler, error)
            raise
        return signal or self.execute(node.orelse)

    def _handle(self, handler: ast.ExceptHandler, error: BaseException) -> Signal | None:
        frame = self.frame
        frame.line = handler.lineno
        if handler.name:
            self.store_name(frame, handler.name, error)
        try:
            signal = self.execute(handler.body)
        finally:
            if handler.name:
                self.store_name(frame, handler.name, MISSING)
        frame.line = handler.lineno
        self.recovered(error)
        return signal


def _catches(kinds: Any, error: BaseException) -> bool:
    """Python's own test, which also rejects what is no class of exceptions."""
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(kind in type(error).__mro__ for kind in kinds)
