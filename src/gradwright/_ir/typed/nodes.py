"""The nodes that a unit can be made of. Each is pure, and nothing overwrites what it reads or gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..graph import Aten, Block, Call, Node, Value
from ..program import Program


@dataclass(frozen=True)
class Rule:
    """The derivative of one operator."""

    # It takes `grad`, `result` and the operator's arguments by name, and gives gradients by the names of the arguments.
    function: Callable[..., dict[str, Any]]
    # The names of what eager saves for backward, and whether it refuses a second backward.
    saved: frozenset[str] = frozenset()
    is_spent: bool = False


@dataclass(eq=False)
class Known(Aten):
    """An operator with one result, whose sizes follow from its arguments'. It has a rule if a gradient flows."""

    rule: Rule | None = None


@dataclass(eq=False)
class Inlined(Node):
    """A call of a Function with one output, opened up. `args` are the call's, and then the numbers that it needs."""

    programs: tuple[Program, ...]
    forward: list[Known] = field(default_factory=list)
    # From the output's gradient to the gradients of the call's arguments. It reads the values of `forward`.
    backward: Block = field(default_factory=Block)
    # What goes through `save_for_backward`.
    saved: list[Value] = field(default_factory=list)

    def as_call(self) -> Call:
        args = self.args[: len(self.programs[0].inputs)]
        return Call(args, self.results, self.location, self.programs, grad_mode=self.grad_mode)


@dataclass(eq=False)
class Scan(Node):
    """A loop of at least one trip over the first dimension of some tensors.

    `args` are the number of trips, the first value of each state, and those tensors. `body` maps the states and a slice
    of each tensor to the next states and some items. The results are the last states, and a stack of each item.
    """

    body: Block
    states: int

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)
