"""A unit: ordinary code and the Functions in it, as one operator with a derived backward."""

from dataclasses import dataclass

import torch

from .._findings.finding import Location
from .graph import Block, Node, Value

# The runtime keeps sets of inputs, and of outputs, as bits.
MAX_OPERANDS = 64


@dataclass(frozen=True, eq=False)
class Derivative:
    """The backward of one output. Each output gets an autograd node of its own."""

    # From the unit's residuals and the output's gradient to a gradient or None for each input.
    block: Block
    # The outputs that this one is computed from, and that the user can get at.
    follows: frozenset[int]
    # The outputs, itself included, whose backward eager would refuse once this one's has run.
    spends: frozenset[int]


@dataclass(frozen=True, eq=False)
class Unit:
    """`plain` is what it means, and `forward` and `derivatives` are a quicker way to that."""

    name: str
    location: Location
    # The original operators, for autograd. After the inputs it may take a token for each output, as `rejoined` does,
    # and then the first of the residuals, as `restore_` does.
    plain: Block
    # From the inputs to the outputs, followed by the residuals.
    forward: Block
    # Per output. None for one that has no gradient.
    derivatives: tuple[Derivative | None, ...]
    # The inputs that are taken to require a gradient. A call with other flags runs `plain`.
    tracked: frozenset[int]
    # The inputs whose values any gradient depends on.
    held: frozenset[int]
    # That of all its tensors. A call with others runs `plain`.
    device: torch.device
    # Whether no output can need a gradient, whatever the flags are.
    is_inert: bool = False

    @property
    def inputs(self) -> list[Value]:
        return self.forward.params


@dataclass(eq=False)
class Fused(Node):
    """A call of a unit. Its results are new tensors."""

    unit: Unit
