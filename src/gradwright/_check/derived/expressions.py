"""Python expressions that know their value on the example, and that plain torch code can compute with."""

import ast
import math
from collections.abc import Callable
from typing import Any

import torch

# What the written code may name.
GLOBALS = {"torch": torch, "math": math}


class NotDerived(Exception):
    """Forward has something that we can't write a short backward for."""


class Expression:
    """`template` has a `{}` for each operand. One with no operands is a variable."""

    def __init__(self, table: "Table", template: str, operands: tuple["Expression", ...], value: Any) -> None:
        self.table, self.template, self.operands, self.value = table, template, operands, value
        # The name that it would best have as a variable, and whether that is one of forward's own.
        self.label, self.is_users = "", False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(self.value, name)):
            return self.table.make(f"{{}}.{name}", self)
        return lambda *args, **kwargs: self.table.call(f"{{}}.{name}", (self,), args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        table = next(arg.table for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Expression))
        return table.call(f"torch.{func.__name__}", (), args, kwargs or {})

    @property
    def negated(self) -> "Expression | None":
        """What this is the negative of."""
        return self.operands[0] if self.template == "-{}" else None

    def __neg__(self) -> "Expression":
        return self.table.make("-{}", self) if self.negated is None else self.negated

    def __invert__(self) -> "Expression":
        return self.table.make("~{}", self)


def binary(symbol: str, left: Any, right: Any) -> Any:
    """With the simplifications that a person makes without thinking."""
    table = (left if isinstance(left, Expression) else right).table
    is_one = [type(operand) in (int, float) and operand == 1 for operand in (left, right)]
    signed = [operand.negated if isinstance(operand, Expression) else None for operand in (left, right)]
    if is_one[1] and symbol in ("*", "/", "**"):
        return left
    if is_one[0] and symbol == "*":
        return right
    if symbol == "+" and left is right:
        return binary("*", 2, left)
    if symbol in ("+", "-") and signed[1] is not None:
        return binary("-" if symbol == "+" else "+", left, signed[1])
    if symbol in ("*", "/") and signed[0] is not None:
        return -binary(symbol, signed[0], right)
    if symbol in ("*", "/") and signed[1] is not None:
        return -binary(symbol, left, signed[1])
    is_product = isinstance(right, Expression) and not right.is_users and right.template.endswith(" * {}")
    if symbol == "*" and is_product and isinstance(left, Expression) and len(right.operands) == 1:
        # g * (2 * x) as 2 * g * x.
        return binary("*", table.make(right.template, left), right.operands[0])
    if symbol == "*" and left is right:
        return table.make("{} ** 2", left)
    return table.make(f"{{}} {symbol} {{}}", left, right)


def _operator(symbol: str, *, swapped: bool = False) -> Callable[[Expression, Any], Any]:
    return lambda self, other: binary(symbol, other, self) if swapped else binary(symbol, self, other)


ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "matmul": "@", "and": "&", "or": "|"}
ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
for _name, _symbol in (ARITHMETIC | ORDERINGS).items():
    setattr(Expression, f"__{_name}__", _operator(_symbol))
for _name, _symbol in ARITHMETIC.items():
    setattr(Expression, f"__r{_name}__", _operator(_symbol, swapped=True))


class Table:
    """Makes each distinct expression once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Expression] = {}

    def variable(self, name: str, value: Any) -> Expression:
        found = Expression(self, name, (), value)
        found.label, found.is_users = name, True
        return found

    def _spelled(self, value: Any, operands: list[Expression]) -> str:
        """A constant goes into the template, and an expression into `operands`."""
        if isinstance(value, Expression):
            operands.append(value)
            return "{}"
        if isinstance(value, tuple | list):
            return f"[{', '.join(self._spelled(item, operands) for item in value)}]"
        if isinstance(value, float) and not math.isfinite(value):
            return "math.nan" if value != value else "math.inf" if value > 0 else "(-math.inf)"
        if isinstance(value, torch.device):
            return repr(str(value))
        if isinstance(value, bool | int | float | None | torch.dtype | torch.memory_format | torch.layout):
            return f"({value})" if str(value).startswith("-") else str(value)
        if isinstance(value, str) and value.isidentifier():
            return repr(value)
        raise NotDerived

    def make(self, template: str, *parts: Any) -> Expression:
        operands: list[Expression] = []
        template = template.format(*(self._spelled(part, operands) for part in parts))
        key = template, *operands
        if key not in self._made:
            names = {f"_{index}": operand.value for index, operand in enumerate(operands)}
            # The text has only our templates, the names of torch's operators, and numbers.
            value = eval(template.format(*names), GLOBALS | names)
            self._made[key] = Expression(self, template, tuple(operands), value)
        return self._made[key]

    def call(self, callee: str, owner: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callee == "{}.pow" and len(args) == 1:
            return binary("**", owner[0], args[0])
        holes = ", ".join([*["{}"] * len(args), *(f"{name}={{}}" for name in kwargs)])
        return self.make(f"{callee}({holes})", *owner, *args, *kwargs.values())


def text_of(expression: Expression, names: dict[Expression, str]) -> str:
    """Its own operation, with a name or the whole text for each operand, and no more brackets than it needs."""
    operands = (names.get(operand) or f"({text_of(operand, names)})" for operand in expression.operands)
    return ast.unparse(ast.parse(expression.template.format(*operands), mode="eval"))
