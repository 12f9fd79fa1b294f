"""Lets a plain torch function, such as a rule, write typed IR."""

from collections.abc import Callable
from typing import Any

import torch

from ..._torch_private.operators import Formal, Overload, overloads, schema
from ..graph import Kind, Value
from .builder import Typed, is_tensor
from .operators import apply


def _fits(formal: Formal, arg: Any) -> bool:
    kind = formal.type.removeprefix("Optional[")
    if arg is None:
        return formal.type.startswith("Optional[")
    if isinstance(arg, tuple | torch.dtype):
        return kind.startswith("List[" if isinstance(arg, tuple) else "ScalarType")
    return kind.startswith("Tensor" if is_tensor(arg) else ("number", "int", "float", "bool"))


def _overload(name: str, args: tuple[Any, ...]) -> Overload:
    for op in overloads(name):
        formals = schema(op).formals
        if len(args) <= len(formals) and all(map(_fits, formals, args)):
            rest = formals[len(args) :]
            if all(formal.has_default for formal in rest):
                return op
    raise TypeError(f"no overload of {name} takes {args}")


def traced(typed: Typed, arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(traced(typed, item) for item in arg)
    return Traced(typed, arg) if isinstance(arg, Value) else arg


def untraced(arg: Any) -> Any:
    return tuple(map(untraced, arg)) if isinstance(arg, tuple | list) else arg.value if isinstance(arg, Traced) else arg


def _operator(name: str, *, reflected: bool = False) -> Callable[["Traced", Any], Any]:
    return lambda own, other: own.binary(name, *((other, own) if reflected else (own, other)))


class Traced:
    """Stands for a tensor or a number. Each operation on it adds a node."""

    def __init__(self, typed: Typed, value: Value) -> None:
        self.typed, self.value = typed, value

    def call(self, name: str, *args: Any) -> Any:
        given = untraced(args)
        return Traced(self.typed, apply(self.typed, _overload(name, given), *given))

    def binary(self, name: str, left: Any, right: Any) -> Any:
        if is_tensor(untraced(left)):
            return self.call(name, left, right)
        if not is_tensor(untraced(right)):
            numbers = untraced([left, right])
            if name == "div" or any(getattr(n, "kind", type(n)) not in (Kind.INT, int) for n in numbers):
                numbers = [
                    n if getattr(n, "kind", None) is Kind.FLOAT else self.typed.number("float", n) for n in numbers
                ]
            return traced(self.typed, self.typed.number("truediv" if name == "div" else name, *numbers))
        return right.reciprocal() * left if name == "div" else self.call({"sub": "rsub"}.get(name, name), right, left)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self.call(name, self, *args)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return next(arg for arg in args if isinstance(arg, Traced)).call(function.__name__, *args)

    @property
    def shape(self) -> Any:
        return traced(self.typed, self.typed.shape(self.value))

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def __neg__(self) -> Any:
        return self.call("neg", self) if is_tensor(self.value) else self * -1

    def __invert__(self) -> Any:
        return self.call("logical_not", self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __matmul__ = _operator("logical_and"), _operator("logical_or"), _operator("mm")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
