"""Executes `try` and `with`, whose code may run because of an error."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..._findings import codes
from ..._ir.program import UNHANDLED
from ..._state import MISSING
from ..policy import Restart
from ..recorder import Refused
from .builtin_calls import Mode, as_mode
from .statements import Signal, Statements


def _is_abort(error: BaseException) -> bool:
    """Whether `error` ends the recording, and is none that the user's code would meet in eager."""
    is_interrupt = isinstance(error, KeyboardInterrupt) and not hasattr(error, "raised_by_statement")
    return is_interrupt or isinstance(error, Restart | Refused)


class Handlers(Statements):
    @contextlib.contextmanager
    def catching(self, catcher: Any) -> Iterator[None]:
        self.catchers.append(catcher)
        try:
            yield
        finally:
            self.catchers.pop()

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
        if not (hasattr(kind, "__enter__") and hasattr(kind, "__exit__")):
            raise TypeError(f"{kind.__name__!r} object does not support the context manager protocol")

        def leave(error: BaseException | None) -> Any:
            self.frame.line = node.lineno
            details = [None] * 3 if error is None else [type(error), error, error.__traceback__]
            return self.call(self.class_member(kind, "__exit__"), [manager, *details], {})

        entered = self.call(self.class_member(kind, "__enter__"), [manager], {})
        try:
            with self.catching(node):
                signal = body(entered)
        except BaseException as error:
            if _is_abort(error):
                self._clean_up(functools.partial(leave, error))
                raise
            if not self.truth(leave(error)):
                raise
            self._recovered(error)
            return None
        leave(None)
        return signal

    def _recovered(self, error: BaseException | None) -> None:
        while error is not None and not getattr(error, "depends_on_data", False):
            error = error.__context__
        if error is not None:
            self.recorder.refuse(
                codes.CONSTRUCT,
                "this recovers from an error of a tensor operation, which other inputs may not cause",
                "Test for the condition with `if` instead.",
            )

    def _Try(self, node: ast.Try) -> Signal | None:
        try:
            signal = self._try_except(node)
        except BaseException as error:
            if _is_abort(error):
                self._clean_up(lambda: self.execute(node.finalbody))
                raise
            if (final := self.execute(node.finalbody)) is None:
                raise
            self._recovered(error)
            return final
        return self.execute(node.finalbody) or signal

    def _try_except(self, node: ast.Try) -> Signal | None:
        nodes = self.recorder.scopes[-1].block.nodes
        count = len(nodes)
        try:
            with self.catching(node) if node.handlers else contextlib.nullcontext():
                signal = self.execute(node.body)
        except BaseException as error:
            for handler in [] if _is_abort(error) else node.handlers:
                if handler.type is None or _catches(self.evaluate(handler.type), error):
                    return self._handle(handler, error)
            raise
        if node.handlers and len(nodes) > count:
            self.frame.line = node.lineno
            self.recorder.note(UNHANDLED)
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
        self._recovered(error)
        return signal


def _catches(kinds: Any, error: BaseException) -> bool:
    """Python's own test, which also rejects what is no class of exceptions."""
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(kind in type(error).__mro__ for kind in kinds)
