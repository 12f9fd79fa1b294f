"""Builds typed IR.

A size is a number of the IR, or a constant. Where the example suggests something about sizes that the operators need,
such as that two are equal, a guard is added. A size that is 1 in the example is always fixed in that way, so the
example's shapes tell what is broadcast.
"""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._findings.finding import NOWHERE, Location
from ..builder import substituted
from ..graph import NUMBERS, Depends, Guard, Kind, Node, Prim, Value, values_in
from ..primitives import PRIMITIVES

Dim = int | Value
Dims = tuple[Dim, ...]


class Untyped(Exception):
    """The code at hand can't be part of a unit. The argument says why."""


class SizeGuard(Guard):
    """One that this builder added. Where it fails, the original code may well work."""


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Value) and arg.kind is Kind.TENSOR


def is_float(value: Value) -> bool:
    return value.dtype is not None and (value.dtype.is_floating_point or value.dtype.is_complex)


def key_of(arg: Any) -> Any:
    """Equal for equal arguments. Unlike `==`, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return tuple(map(key_of, arg)) if isinstance(arg, tuple) else arg if isinstance(arg, Value) else repr(arg)


class Typed:
    def __init__(self, hints: dict[Value, Any], device: torch.device) -> None:
        # Every tensor is on it.
        self.device = device
        # The example's value of each number for which it is known.
        self.hints = hints
        self.where: Location = NOWHERE
        self.nodes: list[Node] = []
        # Where operators on tensors go, if not to `nodes`.
        self.body: list[Node] | None = None
        # Off where the sizes are known to fit, as they are in a backward.
        self.checks = True
        # Tensors whose dtype and rank are certain to be the example's.
        self.certain: set[Value] = set()
        self.known: ChainMap[Any, Any] = ChainMap()
        self.equal: ChainMap[Value, Any] = ChainMap()
        self.dims: ChainMap[Value, Dims] = ChainMap()
        self.makers: dict[Value, Node] = {}

    def unchecked(self, dims: ChainMap[Value, Dims], where: Location) -> "Typed":
        """A builder for another block, over tensors with these sizes."""
        other = Typed(self.hints, self.device)
        other.dims, other.where, other.checks = dims.new_child(), where, False
        return other

    def restart(self, nodes: list[Node]) -> None:
        """Goes on with `nodes`, which belong to another function, where no earlier number can be read."""
        self.nodes, self.known = nodes, ChainMap()

    @contextlib.contextmanager
    def _scoped(self) -> Iterator[None]:
        before = self.nodes, self.known, self.equal, self.dims
        self.nodes = []
        self.known, self.equal, self.dims = self.known.new_child(), self.equal.new_child(), self.dims.new_child()
        try:
            yield
        finally:
            self.nodes, self.known, self.equal, self.dims = before

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Node]]:
        """For a branch or a loop's body. What is learnt in it doesn't hold afterwards."""
        with self._scoped():
            yield self.nodes

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """After an exception, nothing that was added in here is left."""
        with self._scoped():
            yield
            nodes, known, equal, dims = self.nodes, self.known.maps[0], self.equal.maps[0], self.dims.maps[0]
        self.nodes += nodes
        self.known.update(known)
        self.equal.update(equal)
        self.dims.update(dims)

    @contextlib.contextmanager
    def diverted(self, body: list[Node] | None) -> Iterator[None]:
        """Operators on tensors go to `body`. Numbers and guards stay outside."""
        before, self.body = self.body, body
        try:
            yield
        finally:
            self.body = before

    def add(self, node: Node) -> None:
        (self.nodes if self.body is None else self.body).append(node)
        self.makers.update(dict.fromkeys(node.results, node))

    # Numbers.

    def hint(self, number: Any) -> Any:
        return self.hints.get(number) if isinstance(number, Value) else number

    def canonical(self, arg: Any) -> Any:
        """The one that stands for all the numbers that are known to equal `arg`."""
        if isinstance(arg, tuple):
            return tuple(map(self.canonical, arg))
        while isinstance(arg, Value) and arg in self.equal:
            arg = self.equal[arg]
        return arg

    def number(self, name: str, *args: Any, kind: Kind | None = None) -> Any:
        """A stable primitive's result. It is a constant if the arguments are."""
        args, primitive = self.canonical(args), PRIMITIVES[name]
        operands = list(values_in(args))
        if not operands and kind is not Kind.INTS:
            # An error is left to run time, where it may be in a branch that isn't taken.
            with contextlib.suppress(ArithmeticError, ValueError):
                return primitive.run(*args)
        if name in ("eq", "ne") and args[0] is args[1] and args[0].kind is not Kind.FLOAT:
            return name == "eq"
        if name == "mul" and key_of(1) in map(key_of, args):
            return args[key_of(args[0]) == key_of(1)]
        if name == "floordiv" and key_of(args[1]) == key_of(1):
            return args[0]
        key = name, key_of(args)
        if key not in self.known:
            first = operands[0].kind if operands else NUMBERS.get(type(args[0]), Kind.INT)
            depends = max((value.depends for value in operands), default=Depends.TYPES)
            result = self.known[key] = Value(kind or primitive.kind or first, depends)
            self.nodes.append(Prim(args, [result], self.where, name))
            if all(value in self.hints for value in operands):
                with contextlib.suppress(ArithmeticError, ValueError):
                    self.hints[result] = primitive.run(*substituted(args, self.hints))
        return self.canonical(self.known[key])

    def product(self, dims: Sequence[Dim]) -> Dim:
        total: Dim = 1
        for dim in dims:
            total = self.number("mul", total, dim)
        return total

    def assume(self, condition: Any, text: str) -> None:
        condition = self.canonical(condition)
        if self.hint(condition) is not True:
            raise Untyped(f"the example doesn't show that {text}")
        if condition is not True and self.checks:
            self.nodes.append(SizeGuard((condition,), [], self.where, f"{text} ({self.where.brief})"))
            self.equal[condition] = True

    def as_in_example(self, number: Any, text: str) -> Any:
        number, hint = self.canonical(number), self.hint(number)
        if isinstance(number, Value):
            if hint is None:
                raise Untyped(f"{text} depends on data")
            self.assume(self.number("eq", number, hint), f"{text} is {hint}")
            self.equal[number] = hint
        return hint

    def size(self, number: Any) -> Dim:
        """`number` as a tensor's size."""
        number = self.canonical(number)
        if self.hint(number) is None:
            raise Untyped("a size depends on data")
        size: Dim = self.as_in_example(number, "a size") if self.hint(number) == 1 else number
        return size

    def same(self, first: Any, second: Any) -> Any:
        first, second = self.canonical(first), self.canonical(second)
        if not isinstance(second, Value):
            first, second = second, first
        if self.checks or self.hint(first) != self.hint(second):
            self.assume(self.number("eq", first, second), "two sizes are equal")
        if self.checks and isinstance(second, Value) and first is not second:
            self.equal[second] = first
        return first

    def same_dims(self, first: Dims, second: Dims) -> Dims:
        if len(first) != len(second):
            raise Untyped("two ranks differ")
        return tuple(map(self.same, first, second))

    def example(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(map(self.hint, dims))

    # Tensors.

    def tensor(self, dtype: torch.dtype | None, dims: Dims, name: str = "") -> Value:
        value = Value(Kind.TENSOR, name=name, dtype=dtype, shape=self.example(dims))
        self.dims[value] = dims
        return value

    def like(self, value: Value) -> Value:
        return self.tensor(value.dtype, self.shape(value), value.name)

    def shape(self, value: Value) -> Dims:
        """A tensor that we know nothing of is taken to have the example's dtype and rank from here on."""
        if value not in self.dims:
            if value.dtype is None:
                raise Untyped("a tensor has no example")
            sizes = self._ask("sizes", value, Kind.INTS, list(value.shape))
            if value not in self.certain:
                self.as_in_example(self._ask("dtype", value, Kind.DTYPE, value.dtype), "a dtype")
                self.as_in_example(self.number("length", sizes), "a rank")
            found = [self._ask("get", sizes, Kind.INT, size, index) for index, size in enumerate(value.shape)]
            self.dims[value] = tuple(map(self.size, found))
        dims: Dims = self.canonical(self.dims[value])
        return dims

    def _ask(self, name: str, subject: Value, kind: Kind, hint: Any, *more: Any) -> Value:
        result = Value(kind)
        self.nodes.append(Prim((subject, *more), [result], self.where, name))
        self.hints[result] = hint
        return result
