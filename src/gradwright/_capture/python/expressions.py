"""Evaluates expressions."""

import ast
import functools
import itertools
import logging
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._ir.graph import Kind
from ..._torch_private.operators import ASSERTIONS
from ..policy import Fork, Staging
from ..sequences import SymList
from ..symbols import NAMELESS, DeviceType, Sym, both, concrete, negate, number_kind, usable
from ..text import joined
from .attributes import present
from .builtin_calls import OUTPUT
from .calls import MUTATORS, Calls
from .machine import Frame
from .source import Comprehension, Definition, nested_code

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
}
_MAX_RECURSION = 3


def _mapping(value: Any) -> dict[Any, Any]:
    return {**value}


def _effects_in(node: ast.AST) -> Iterator[ast.expr]:
    """The parts of a message that plainly change something: `:=`, `next`, and methods such as `pop` and `add_`."""
    callee = getattr(node, "func", None)
    name = callee.attr if isinstance(callee, ast.Attribute) else ""
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_change = is_in_place or name in MUTATORS or getattr(callee, "id", "") == "next"
    if isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Call) and is_change):
        yield node
    elif not isinstance(node, ast.Lambda | ast.IfExp | ast.BoolOp | Comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _effects_in(child)


class Expressions(Calls):
    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def evaluate(self, node: ast.expr) -> Any:
        return getattr(self, f"_{type(node).__name__}")(node)

    def is_staged(self, fork: Fork, condition: Any) -> bool:
        depth = sum(scope.fork == fork for scope in self.recorder.scopes)
        return type(condition) is Sym and self.recorder.policy.level(fork) is Staging.STAGED and depth < _MAX_RECURSION

    def choose(self, node: ast.AST, condition: Any, then: Callable[[], Any], orelse: Callable[[], Any]) -> Any:
        if self.is_staged(Fork(node), condition):
            return self.stager.branch(Fork(node), condition, then, orelse)
        return then() if condition else orelse()

    def condition(self, node: ast.expr) -> Any:
        """The truth of an expression, which may be symbolic."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negate(self.condition(node.operand))
        if isinstance(node, ast.BoolOp):
            flag = self._short_circuit(node, node.values, self.condition)
        else:
            flag = self.truth(self.evaluate(node))
        # A node that we have made has no source.
        if type(flag) is Sym and NAMELESS in flag.text and hasattr(node, "col_offset"):
            flag.text = f"`{ast.unparse(node)}`"
        return flag

    def _short_circuit(self, node: ast.BoolOp, operands: list[ast.expr], evaluate: Callable[[ast.expr], Any]) -> Any:
        first = evaluate(operands[0])
        if len(operands) == 1:
            return first
        flag, is_and = self.truth(first), isinstance(node.op, ast.And)
        stop = (not is_and) if number_kind(first) is Kind.BOOL else first
        sides = [lambda: self._short_circuit(node, operands[1:], evaluate), lambda: stop]
        return self.choose(operands[0], flag, *(sides if is_and else sides[::-1]))

    def require(self, test: ast.expr, fail: Callable[[], Any]) -> None:
        """`assert test`."""
        line, holds = self.frame.line, self.condition(test)
        self.frame.line = line
        if not (holds.example if type(holds) is Sym else holds):
            # Under a guard, this is not the only way out of the enclosing branch.
            concrete(holds)
            fail()
        self.recorder.guard(holds, "an assertion failed", mirrors_raise=True)

    def new_list(self, node: ast.AST, items: list[Any]) -> Any:
        if self.recorder.policy.growing_lists.get(node):
            growing = SymList(self.recorder, node)
            for item in items:
                growing.append(item)
            return growing
        self.stager.list_origins[id(items)] = items, node
        return items

    def items(self, nodes: list[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            starred = isinstance(node, ast.Starred)
            found += self.unpack(self.evaluate(node.value)) if starred else [self.evaluate(node)]  # type: ignore[attr-defined]
        return found

    def unpack(self, value: Any, most: int | None = None) -> list[Any]:
        """The items of `value`, or only the first `most` of them."""
        value = present(value)
        items = self.tensor_method("__iter__", value) if isinstance(value, torch.Tensor) else value
        if most is not None and type(items) not in (list, tuple):
            items = self.natively(itertools.islice, self.natively(iter, items), most)
        return [usable(item) for item in self.listed(items)]

    def make_function(self, node: Definition) -> types.FunctionType:
        frame = self.frame
        visible = tuple(name for name in frame.cells if name.isidentifier())
        code = nested_code(node, frame.function.__code__.co_filename, visible)
        defaults = tuple(self.items(node.args.defaults)) or None
        cells = tuple(frame.cells[name] for name in code.co_freevars)
        function = types.FunctionType(code, frame.function.__globals__, None, defaults, cells)
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        function.__kwdefaults__ = {arg.arg: self.evaluate(value) for arg, value in pairs if value} or None
        self.made.add(function)
        return function

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.make_function(node)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.load_name(self.frame, node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.store_name(self.frame, node.target.id, value)
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.load_attribute(self.evaluate(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.load_item(self.evaluate(node.value), self.evaluate(node.slice))

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*[part and self.evaluate(part) for part in (node.lower, node.upper, node.step)])

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.items(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.new_list(node, self.items(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return self.natively(set, self.items(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        found: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                found.update(self.natively(_mapping, self.evaluate(value)))
            else:
                self.natively(found.update, [(self.evaluate(key), self.evaluate(value))])
        return found

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.condition(node)
        return self.unary(OPERATORS[type(node.op)], self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.binary(OPERATORS[type(node.op)], self.evaluate(node.left), self.evaluate(node.right))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, node.values, self.evaluate)

    def _IfExp(self, node: ast.IfExp) -> Any:
        test = self.condition(node.test)
        return self.choose(node, test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def _Compare(self, node: ast.Compare) -> Any:
        def link(index: int, left: Any) -> Any:
            right = self.evaluate(node.comparators[index])
            result = self._compare(node.ops[index], left, right)
            if index + 1 == len(node.ops):
                return result
            stop = False if number_kind(result) is Kind.BOOL else result
            return self.choose(
                node.comparators[index], self.truth(result), lambda: link(index + 1, right), lambda: stop
            )

        return link(0, self.evaluate(node.left))

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            result = self.identical(left, right)
        elif not isinstance(op, ast.In | ast.NotIn):
            return self.binary(OPERATORS[type(op)], left, right)
        elif type(left) in (Sym, DeviceType) and type(right) in (tuple, list, set, frozenset):
            result = negate(functools.reduce(both, [negate(self.truth(left == item)) for item in right], True))
        else:
            result = self.natively(operator.contains, present(right), present(left))
            if result and type(right) is dict:
                # Only one side of a staged branch may have put it there.
                usable(self.natively(right.get, present(left)))
        return negate(result) if isinstance(op, ast.IsNot | ast.NotIn) else result

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return joined(self.items(node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        if node.conversion != -1:
            value = self.call({"s": str, "r": repr, "a": ascii}[chr(node.conversion)], [value], {})
        return self.call(format, [value, self.evaluate(node.format_spec) if node.format_spec else ""], {})

    def _Call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        if any(function is f for f in OUTPUT) or isinstance(getattr(function, "__self__", None), logging.Logger):
            self.items([part for arg in (*node.args, *node.keywords) for part in _effects_in(arg)])
            return self.leave_out(function, "a message is not printed")
        if any(function is f for f in ASSERTIONS) and node.args:
            return self.require(node.args[0], lambda: function(False, "a condition does not hold"))
        return self.call_with(function, node)

    def call_with(self, function: Any, node: ast.Call) -> Any:
        # Python unpacks a lone starred argument last.
        lone = node.args[0] if len(node.args) == 1 and isinstance(node.args[0], ast.Starred) else None
        given = self.evaluate(lone.value) if lone else self.items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            more = {keyword.arg: value} if keyword.arg else self.natively(_mapping, value)
            if repeated := kwargs.keys() & more.keys():
                raise TypeError(f"got multiple values for keyword argument {min(repeated)!r}")
            kwargs.update(more)
        args = self.unpack(given) if lone else given
        self.frame.line = node.func.end_lineno or node.lineno
        return self.call(function, args, kwargs)
