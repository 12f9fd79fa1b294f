"""Values, nodes and blocks.

Each value is defined once, but tensors are not immutable: views and in-place operators stay as the user wrote them,
so running the nodes in order is what eager PyTorch does. An in-place operator has no result of its own.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from .._findings.finding import Location
from .._torch_private.operators import Overload, schema

if TYPE_CHECKING:
    from .program import Program


GUARD_PREFIX = "gradwright: this was converted assuming that "


class Kind(enum.Enum):
    """The type of a value."""

    TENSOR = "Tensor"
    INT = "int"
    FLOAT = "float"
    BOOL = "bool"
    DTYPE = "dtype"
    DEVICE = "device"
    INTS = "ints"
    TENSORS = "tensors"


NUMBERS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}


class Depends(enum.IntEnum):
    """What two calls must share for a value to be the same in both. For a tensor, it is about the shape."""

    TYPES = 0
    SCALARS = 1
    SIZES = 2
    DATA = 3


@dataclass(eq=False)
class Value:
    """A tensor, number or list that is defined once.

    `dtype` and `shape` are the example's. They are hints: code that relies on them must check at run time.
    """

    kind: Kind
    depends: Depends = Depends.SIZES
    name: str = ""
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()


@dataclass(eq=False)
class Block:
    """Nodes that run in order, from `params` to `results`."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class Region:
    """One call of a `gw.op`. The nodes that it recorded are consecutive in their block, and each refers to it.

    They may also read other values, such as a module's weights, and define others that are read later, such as state.
    """

    name: str
    domain: str
    location: Location
    # The tensors among the arguments, in the order of the signature.
    inputs: list[Value] = field(default_factory=list)
    input_names: list[str] = field(default_factory=list)
    # The other arguments by name, defaults included: constants, values, and tuples of those.
    attributes: dict[str, Any] = field(default_factory=dict)
    # For a float among `attributes`: the value, defined before the region, that its nodes read in its place.
    parameters: dict[str, Value] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        """All of its signature, which stays whole even if a part is not used."""
        return [*self.inputs, *values_in([*self.attributes.values()]), *self.parameters.values(), *self.outputs]


@dataclass(eq=False)
class Node:
    """One operation. An argument is a `Value`, a Python constant, or a tuple of those."""

    args: tuple[Any, ...]
    results: list[Value]
    location: Location
    # The grad mode that a `with` block set here, or None for the caller's.
    grad_mode: bool | None = field(default=None, kw_only=True)
    region: Region | None = field(default=None, kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()


@dataclass(eq=False)
class Aten(Node):
    """An ATen operator, with every argument of its schema in order."""

    op: Overload
    # The positions of the arguments that it overwrites without a word in its schema.
    fills: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return schema(self.op).name

    @property
    def named(self) -> dict[str, Any]:
        return {formal.name: arg for formal, arg in zip(schema(self.op).formals, self.args, strict=True)}


@dataclass(eq=False)
class Prim(Node):
    """An entry of `primitives.PRIMITIVES`."""

    name: str


@dataclass(eq=False)
class Guard(Node):
    """Raises unless `args[0]` is true. With `mirrors_raise` eager raises too, so nothing is assumed."""

    message: str
    mirrors_raise: bool = False

    @property
    def failure(self) -> str:
        return self.message if self.mirrors_raise else GUARD_PREFIX + self.message


@dataclass(eq=False)
class If(Node):
    """A branch on `args[0]`. Its results are those of the side that ran."""

    then: Block
    orelse: Block
    # The condition in the user's words.
    text: str = "what this line tests"

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.then, self.orelse)


@dataclass(eq=False)
class Loop(Node):
    """A `while` loop.

    `args` are the first values of `body.params`, and `body.results` the next. Runs while the first is true.
    """

    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(eq=False)
class Call(Node):
    """A model's call of a Function. `programs` differ only in which inputs need a gradient."""

    programs: tuple[Program, ...]


def values_in(arg: Any) -> Iterator[Value]:
    if isinstance(arg, Value):
        yield arg
    elif isinstance(arg, tuple | list):
        for item in arg:
            yield from values_in(item)


def walk(block: Block) -> Iterator[Node]:
    """Every node in `block`, at any depth."""
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from walk(inner)


def uses(node: Node) -> Iterator[Value]:
    """Every value that `node` or a node inside it reads."""
    yield from values_in(node.args)
    for block in node.blocks:
        yield from used_in(block)


def used_in(block: Block) -> Iterator[Value]:
    for node in block.nodes:
        yield from uses(node)
    for region in dict.fromkeys(node.region for node in block.nodes):
        yield from region.values if region else ()
    yield from values_in(block.results)


def guards(block: Block) -> list[Guard]:
    """The guards that stand for an assumption."""
    return [node for node in walk(block) if isinstance(node, Guard) and not node.mirrors_raise]


def free_values(node: Node) -> list[Value]:
    """What the blocks of `node` read from outside."""
    inner = [each for block in node.blocks for each in walk(block)]
    own = {value for each in (node, *inner) for block in each.blocks for value in block.params}
    own.update(value for each in inner for value in each.results)
    return list(dict.fromkeys(value for block in node.blocks for value in used_in(block) if value not in own))
