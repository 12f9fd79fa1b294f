"""Stand-ins for Python values that differ from call to call: sizes, float arguments, dtypes, device types.

Arithmetic on them is recorded. Whatever asks for the actual value gets the example's, under a guard. None of them
subclasses the type that it stands for, since C code would then read the example's value unseen; they only claim that
type to `isinstance`.
"""

from __future__ import annotations

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._ir.graph import NUMBERS, Depends, Kind, Value
from .._ir.primitives import COMPARISONS, DIVISIONS, PRIMITIVES, WHOLE_FLOATS, fits
from .._objects.trees import tree_map
from .exactness import Checks
from .policy import Fork, Outdated

if TYPE_CHECKING:
    from .recorder import Recorder

ACTIVE: contextvars.ContextVar[Recorder] = contextvars.ContextVar("recorder")
# The text of a symbol, until the user's code gives it a name or tests it.
NAMELESS = "a computed value"
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}


class Symbolic:
    __slots__ = ()

    def concrete(self) -> Any:
        """The plain value, guarded."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*concrete(args), **concrete(kwargs or {}))


def concrete(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.concrete() if isinstance(leaf, Symbolic) else leaf, tree)


def number_kind(value: Any) -> Kind | None:
    if type(value) is Sym:
        return value.value.kind if value.value.kind in NUMBERS.values() else None
    return NUMBERS.get(type(value))


def plain_number(value: Any) -> Any:
    """NumPy's scalars as Python's."""
    is_numpy = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_numpy else value


def describe(value: Any) -> str:
    return str(getattr(value, "text", "")) if isinstance(value, Symbolic) else repr(value)


def compute(name: str, *operands: Any) -> Any:
    """Record a primitive on numbers. With no symbolic operand left, compute it."""
    if name in ("eq", "ne") and type(operands[0]) is Sym and number_kind(operands[0]) is Kind.FLOAT:
        left, right = operands
        if type(right) is Sym and left.value is right.value:
            # A test for NaN. TorchScript would fold it, taking every value to equal itself.
            is_number = abs(left) <= math.inf
            return is_number if name == "eq" else negate(is_number)
    recorder, run, text = ACTIVE.get(), PRIMITIVES[name].run, _text(name, operands)
    if Sym not in map(type, operands) or name in ("not", "and", "or") or number_kind(operands[0]) is None:
        return recorder.prim(name, *operands, text=text)
    examples = concrete_hint(operands)
    if name in COMPARISONS and not all(_fits(operand) for operand in operands if type(operand) is not Sym):
        return run(*[0 if type(operand) is Sym else operand for operand in operands])
    if name in DIVISIONS and examples[1] == 0:
        return run(examples[0], concrete(operands[1]))
    if not _is_recordable(run, examples):
        # Python raises here, or needs its own integers. Either way it gets the numbers, under a guard.
        return getattr(run, "__wrapped__", run)(*concrete(operands))
    checks = Checks(recorder, name, operands, text)
    checks.before()
    result = recorder.prim(name, *operands, text=text)
    checks.after(result)
    return result


def _text(name: str, operands: Sequence[Any]) -> str:
    words = [describe(operand) for operand in operands]
    if name in _SIGNS:
        return f" {_SIGNS[name]} ".join(f"({word})" if " " in word else word for word in words)
    return words[0] if name == "float" else f"{name}({', '.join(words)})"


def _fits(number: Any) -> bool:
    return type(number) is not int or fits(number)


def _is_recordable(run: Callable[..., Any], examples: Sequence[Any]) -> bool:
    try:
        run(*examples)
    except (ArithmeticError, ValueError):
        return False
    return all(map(_fits, examples))


def _on_floats(name: str, left: Any, right: Any) -> Any:
    """A comparison of an int with a float, or a division of two ints. Python rounds no operand of those."""
    examples = concrete_hint((left, right))
    is_division = name == "truediv"
    is_long = [type(side) is Sym and abs(side.example) >= WHOLE_FLOATS for side in (left, right)]
    if any(is_long) if is_division else (float(examples[0]) == float(examples[1]) and abs(examples[0]) >= WHOLE_FLOATS):
        return getattr(operator, name)(*concrete((left, right)))
    floats = [convert(side, Kind.FLOAT) for side in (left, right)]
    checks = Checks(ACTIVE.get(), name, floats, _text(name, (left, right)))
    if is_division:
        for side in (side for side in floats if type(side) is Sym):
            checks.keeps_digits(side)
    else:
        checks.is_decided(*floats)
    return compute(name, *floats)


def convert(value: Any, kind: Kind) -> Any:
    if number_kind(value) is kind:
        return value
    if kind is Kind.BOOL:
        return value != 0
    if type(value) is not Sym:
        return int(value) if kind is Kind.INT else float(value)
    return compute(kind.value, value)


def common_kind(*numbers: Any) -> Kind:
    return Kind.FLOAT if Kind.FLOAT in map(number_kind, numbers) else Kind.INT


def arithmetic(name: str, left: Any, right: Any) -> Any:
    left, right = plain_number(left), plain_number(right)
    if any(type(side) is complex or type(side).__name__ == "ndarray" for side in (left, right)):
        return getattr(operator, name)(concrete(left), concrete(right))
    if number_kind(left) is None or number_kind(right) is None:
        return NotImplemented
    kind = Kind.FLOAT if name == "truediv" else common_kind(left, right)
    if name == "pow" and kind is Kind.INT and type(right) is Sym and right.value.depends is Depends.DATA:
        # Such as a scale of `2 ** ceil(log2(peak))`. A guard would tie it to the example's values.
        result = compute(name, convert(left, Kind.FLOAT), convert(right, Kind.FLOAT))
        if type(result) is Sym:
            result.recorder.int_or_float.add(result.value)
            return result
    if name == "pow" and kind is Kind.INT:
        # The type of the result depends on the sign of the exponent, and a float would lose digits.
        exponent = concrete(right)
        if type(left) is not Sym or not 0 < exponent <= 8:
            return concrete(left) ** exponent
        return math.prod([left] * (exponent - 1), start=left)
    ints = [number_kind(side) is not Kind.FLOAT for side in (left, right)]
    if (name == "truediv" and all(ints)) or (name in COMPARISONS and kind is Kind.FLOAT and any(ints)):
        return _on_floats(name, left, right)
    return compute(name, convert(left, kind), convert(right, kind))


def extreme(name: str, *numbers: Any) -> Any:
    """The "min" or the "max" of `numbers`."""
    if not any(type(number) is Sym for number in numbers):
        return (min if name == "min" else max)(numbers)
    kind = common_kind(*numbers)
    result = functools.reduce(functools.partial(compute, name), [convert(number, kind) for number in numbers])
    if type(result) is Sym and kind is Kind.FLOAT and Kind.INT in map(number_kind, numbers):
        result.recorder.int_or_float.add(result.value)
    return result


def negate(flag: Any) -> Any:
    return compute("not", flag) if type(flag) is Sym else not flag


def both(left: Any, right: Any) -> Any:
    if type(left) is not Sym:
        return right if left else False
    return compute("and", left, right) if type(right) is Sym else left if right else False


def _operator(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Sym, other: Any) -> Any:
        left, right = (other, self) if swapped else (self, other)
        if name in ("and", "or") and number_kind(left) is number_kind(right) is Kind.BOOL:
            return compute(name, left, right)
        if name in ("and", "or", "xor", "lshift", "rshift"):
            return getattr(operator, f"__{name}__")(concrete(left), concrete(right))
        if name in ("eq", "ne") and self.value.kind is Kind.DTYPE and isinstance(other, torch.dtype):
            return compute(name, left, right)
        return arithmetic(name, left, right)

    return method


class Sym(Symbolic):
    """A number or a dtype. `text` says what it is, for the messages of guards."""

    __slots__ = ("example", "recorder", "text", "value")
    # Makes NumPy's scalars defer to our reflected operators.
    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, value: Value, example: Any, text: str) -> None:
        self.recorder, self.value, self.example = recorder, value, example
        self.text = text if len(text) < 100 else NAMELESS

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def concrete(self) -> Any:
        token = ACTIVE.set(self.recorder)
        try:
            if self.value.kind is Kind.BOOL:
                holds = self if self.example else negate(self)
            else:
                holds = self == self.example if self.example == self.example else self != self
            self.recorder.guard(holds, f"{self.text} is {self.example}")
        finally:
            ACTIVE.reset(token)
        return self.example

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.concrete(), name)

    def __bool__(self) -> bool:
        return self.value.kind is Kind.DTYPE or bool(concrete(convert(self, Kind.BOOL)))

    def __int__(self) -> int:
        return int(concrete(convert(self, Kind.INT)))

    def __index__(self) -> int:
        return operator.index(self.concrete())

    def __float__(self) -> float:
        return float(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __neg__(self) -> Any:
        return compute("neg", convert(self, common_kind(self)))

    def __pos__(self) -> Any:
        return convert(self, common_kind(self))

    def __abs__(self) -> Any:
        return compute("abs", convert(self, common_kind(self)))

    def __invert__(self) -> Any:
        return -1 - self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return self._whole("round") if digits is None else round(self.concrete(), digits)

    def __floor__(self) -> Any:
        return self._whole("floor")

    def __ceil__(self) -> Any:
        return self._whole("ceil")

    def __trunc__(self) -> Any:
        return self._whole("int")

    def _whole(self, name: str) -> Any:
        return compute(name, self) if self.value.kind is Kind.FLOAT else convert(self, Kind.INT)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")


def concrete_hint(tree: Any) -> Any:
    """The example's numbers, unguarded: for messages only."""
    return tree_map(lambda leaf: leaf.example if type(leaf) is Sym else leaf, tree)


class DeviceType(Symbolic):
    """The stand-in for `x.device.type`. Comparing it with a name leaves the device open."""

    __slots__ = ("device", "recorder")

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self.recorder, self.device = recorder, device

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def concrete(self) -> Any:
        self.recorder.guard(self == self.device.type, f"the device is {self.device.type}")
        return self.device.type

    def __eq__(self, other: Any) -> Any:
        if type(other) is not str:
            return self.concrete() == concrete(other)
        return self.recorder.prim("device_is", self.device, other, text=f"device.type == {other!r}")

    def __ne__(self, other: Any) -> Any:
        return negate(self == other)

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.concrete(), name)

    def __contains__(self, part: str) -> bool:
        return part in self.concrete()


class Maybe(Symbolic):
    """A tensor on one side of a staged branch, and None on the other."""

    __slots__ = ("present", "tensor")

    def __init__(self, tensor: torch.Tensor, present: Sym) -> None:
        self.tensor, self.present = tensor, present

    def concrete(self) -> Any:
        recorder = self.present.recorder
        flag = recorder.decided(self.present)
        if type(flag) is Sym:
            recorder.before_fixing(self)
            text = f"{recorder.name_of(self.tensor)} is {'not ' if flag.example else ''}None"
            recorder.guard(flag if flag.example else negate(flag), text)
        return self.tensor if concrete_hint(flag) else None


class Poison(Symbolic):
    """A variable whose values in staged code don't merge. That is harmless until it is read."""

    __slots__ = ("fork", "recorder")

    def __init__(self, recorder: Recorder, fork: Fork) -> None:
        self.recorder, self.fork = recorder, fork

    def concrete(self, *args: Any) -> Any:
        restart = self.recorder.policy.give_up(self.fork)
        raise Outdated if self.recorder.has_ended else restart

    __bool__ = __iter__ = __len__ = __getitem__ = __getattr__ = __eq__ = __call__ = __float__ = __index__ = concrete
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = __truediv__ = __rtruediv__ = concrete


def usable(value: Any) -> Any:
    return value.concrete() if type(value) is Poison else value
