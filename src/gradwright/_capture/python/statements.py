"""Executes statements, other than loops."""

import ast
import enum
import importlib
import sys
from dataclasses import dataclass
from typing import Any

from ..._findings import codes
from ..._objects.state import MISSING
from ..errors import facts_of
from ..policy import Fork, Restart
from ..symbols import Sym, usable
from .builtin_calls import Mode
from .expressions import OPERATORS, Expressions
from .source import own_nodes
from .splitting import as_branch, open_flag

# As a statement of its own, such an operation can only be a test of a shape.
_TESTS = frozenset(("view", "view_as", "reshape", "reshape_as", "unflatten", "expand", "expand_as", "broadcast_to"))
_TESTS |= {"broadcast_tensors", "select", "narrow", "size", "get", "item_float", "item_int", "item_bool"}


class Jump(enum.Enum):
    RETURN = "return"
    # Leaves a loop's body. The value is 0 to go on, 1 for `break`, and more for an exit that the loop has numbered.
    LEAVE = "leave"


@dataclass(frozen=True)
class Signal:
    jump: Jump
    value: Any


# What reaching the end of a list of statements means.
END_OF_FUNCTION = Signal(Jump.RETURN, None)
END_OF_ITERATION = Signal(Jump.LEAVE, 0)


class Exit(ast.Break):
    """A `break` that says which of a loop's exits it is."""

    code: int


def has_jump(node: ast.AST) -> bool:
    return any(isinstance(child, ast.Return | ast.Break | ast.Continue) for child in own_nodes(node))


class Statements(Expressions):
    def execute(self, statements: list[ast.stmt], end: Signal | None = None) -> Signal | None:
        """Run `statements`. The result is the jump that left them, or `end`."""
        pending = statements[::-1]
        while pending:
            node = pending.pop()
            self.frame.line, self.frame.statement = node.lineno, node
            if not isinstance(node, ast.If):
                outcome = NotImplemented if isinstance(node, ast.FunctionDef) else self.split(node, [node], None)
                outcome = getattr(self, f"_{type(node).__name__}")(node) if outcome is NotImplemented else outcome
            else:
                test = self.condition(node.test)
                self.frame.line = node.lineno
                if self.is_staged(Fork(node), test):
                    # A jump on one side skips the statements that follow, so those move into both sides.
                    if has_jump(node):
                        return self._stage_if(node, test, pending[::-1], end)
                    outcome = self._stage_if(node, test, [], None)
                else:
                    outcome = node.body if test else node.orelse
            if isinstance(outcome, Signal):
                return outcome
            pending += reversed(outcome or [])
        return end

    def split(self, node: ast.AST, body: list[ast.stmt], end: Signal | None) -> Any:
        """Runs `body` as both sides of a branch, as `splitting.py` says. NotImplemented if `node` needs none."""
        splits = self.recorder.policy.splits
        if not splits or Fork(node) not in splits:
            return NotImplemented
        branch, flag = as_branch(node, tuple(body)), open_flag(self.frame)
        return self._stage_if(branch, flag, [], end) if self.is_staged(Fork(branch), flag) else NotImplemented

    def _stage_if(self, node: ast.If, test: Sym, rest: list[ast.stmt], end: Signal | None) -> Signal | None:
        frame, jumps = self.frame, set()

        def side(statements: list[ast.stmt]) -> Any:
            try:
                signal = self.execute(statements + rest, end)
            finally:
                frame.line = node.lineno
            jumps.add(signal and signal.jump)
            if len(jumps) > 1:
                raise self.ends_loop_early(Fork(node))
            return signal and signal.value

        value = self.stager.branch(Fork(node), test, lambda: side(node.body), lambda: side(node.orelse))
        (jump,) = jumps
        if jump is Jump.LEAVE and type(value) is Sym and not frame.loops[-1].staged:
            raise self.ends_loop_early(Fork(node))
        return jump and Signal(jump, value)

    def ends_loop_early(self, branch: Fork) -> Restart:
        """A staged branch decides whether an unrolled loop goes on. Stage the loop, or else freeze the branch."""
        if self.frame.loops and self.frame.loops[-1].stageable:
            self.recorder.policy.forced.add(self.frame.loops[-1].fork)
            return Restart()
        return self.recorder.policy.give_up(branch)

    def assign(self, target: ast.expr, value: Any) -> None:
        """`target = value`, or with MISSING, `del target`."""
        if isinstance(target, ast.Name):
            if value is MISSING and target.id not in self.frame.declared_global:
                usable(self.check_bound(self.frame, target.id))
            self.store_name(self.frame, target.id, value)
        elif isinstance(target, ast.Attribute):
            self.store_attribute(self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self.store_item(self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, value)
        else:
            assert isinstance(target, ast.Tuple | ast.List)
            wanted = len(target.elts)
            star = next((i for i, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
            items = [MISSING] * wanted if value is MISSING else self.unpack(value, wanted + 1 if star is None else None)
            if star is not None and len(items) >= wanted - 1:
                stop = len(items) - (wanted - 1 - star)
                items[star:stop] = [items[star:stop]]
            if len(items) != wanted:
                raise ValueError(f"expected {wanted} values to unpack, got {len(items)}")
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part, item)

    def _Expr(self, node: ast.Expr) -> None:
        nodes = self.recorder.scopes[-1].block.nodes
        count = len(nodes)
        mode = self.evaluate(node.value)
        if mode is not None:
            self.tested.update(last for last in nodes[count:][-1:] if getattr(last, "name", "") in _TESTS)
        if type(mode) is Mode and mode.is_immediate and self.recorder.tape is not None:
            # Autograd puts the mode back when a Function's forward or backward ends.
            self.unstage()
            self.recorder.grad_mode = mode.grad
        elif type(mode) is Mode:
            self.recorder.refuse(
                codes.CONSTRUCT, "this changes the grad mode for good", "Use it in a `with` statement."
            )

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))
        elif isinstance(node.target, ast.Attribute | ast.Subscript):
            self.evaluate(node.target.value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target: ast.expr = node.target
        # The parts of the target are evaluated once.
        if isinstance(target, ast.Attribute):
            target = ast.Attribute(ast.Constant(self.evaluate(target.value)), target.attr)
        elif isinstance(target, ast.Subscript):
            owner, index = self.evaluate(target.value), self.evaluate(target.slice)
            target = ast.Subscript(ast.Constant(owner), ast.Constant(index))
        old = self.evaluate(target)
        self.assign(target, self.binary(OPERATORS[type(node.op)], old, self.evaluate(node.value), in_place=True))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, MISSING)

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Global = _Nonlocal = _Pass

    def _Return(self, node: ast.Return) -> Signal:
        return Signal(Jump.RETURN, node.value and self.evaluate(node.value))

    def _Continue(self, node: ast.Continue) -> Signal:
        return END_OF_ITERATION

    def _Break(self, node: ast.Break) -> Signal:
        return Signal(Jump.LEAVE, 1)

    def _Exit(self, node: Exit) -> Signal:
        return Signal(Jump.LEAVE, node.code)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = self.items(node.decorator_list)
        function = self.make_function(node)
        for decorator in reversed(decorators):
            function = self.call(decorator, [function], {})
        self.store_name(self.frame, node.name, function)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
            self.store_name(self.frame, alias.asname or top, module if alias.asname else sys.modules[top])

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        names = [alias.name for alias in node.names]
        module = __import__(node.module or "", self.frame.function.__globals__, None, names, node.level)
        for alias in node.names:
            try:
                member = self.load_attribute(module, alias.name)
            except AttributeError:
                member = sys.modules.get(f"{module.__name__}.{alias.name}", MISSING)
            if member is MISSING:
                raise ImportError(f"cannot import name {alias.name!r} from {module.__name__!r}", name=module.__name__)
            self.store_name(self.frame, alias.asname or alias.name, member)

    def _marked(self, error: Any) -> BaseException:
        """What `raise error` raises."""
        error = self.call(error, [], {}) if isinstance(error, type) and issubclass(error, BaseException) else error
        if not isinstance(error, BaseException):
            raise TypeError("exceptions must derive from BaseException")
        facts = facts_of(error)
        facts.by_statement, facts.raised_at = True, facts.raised_at or self.location()
        return error

    def _Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            message = [self.evaluate(node.msg)] if node.msg and not self._is_moot() else []
            raise self._marked(AssertionError(*message))

        if not sys.flags.optimize:
            self.require(node.test, fail)

    def _is_moot(self) -> bool:
        """Whether an error here can only become a guard. Its message would read sizes and values, and so fix them."""
        return self.recorder.speculating and not any(self.catchers)

    def _Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise
        if isinstance(node.exc, ast.Call) and self._is_moot():
            kind = self.evaluate(node.exc.func)
            if isinstance(kind, type) and issubclass(kind, BaseException):
                raise self._marked(kind.__new__(kind))
            error = self.call_with(kind, node.exc)
        else:
            error = self.evaluate(node.exc)
        if node.cause is None:
            raise self._marked(error)
        cause = self.evaluate(node.cause)
        raise self._marked(error) from cause
