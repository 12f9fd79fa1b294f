"""Where the gradient of a tensor in a trace goes."""

from collections.abc import Iterable
from dataclasses import dataclass

# The first two bits are for gradients that get to no input or member.
_NOWHERE, _OWN_LEAF = 1, 2


@dataclass(frozen=True)
class Flow:
    """True if the tensor may require a gradient. Each input and member of the model is one bit of its sets."""

    # What its gradient may get to, and what it gets to whichever way the branches go.
    reach: int = 0
    sure: int = 0
    # Whether it requires one in the example. Otherwise it may in another call.
    in_example: bool = False

    def __bool__(self) -> bool:
        return bool(self.reach)

    def __or__(self, other: "Flow") -> "Flow":
        """For a tensor that is computed from both."""
        return Flow(self.reach | other.reach, self.sure | other.sure, self.in_example or other.in_example)

    def either(self, other: "Flow") -> "Flow":
        """For a tensor that is one or the other."""
        return Flow(self.reach | other.reach, self.sure & other.sure, self.in_example or other.in_example)

    @property
    def reaches_own_leaf(self) -> bool:
        return bool(self.sure & _OWN_LEAF)

    def ended(self) -> "Flow":
        """For a tensor that requires a gradient because this does, but passes none on."""
        return Flow(_NOWHERE, _NOWHERE, self.in_example) if self else NEVER


NEVER = Flow()
# For a leaf that the model or the trace makes.
OWN_LEAF = Flow(_OWN_LEAF, _OWN_LEAF, True)


def source(number: int, in_example: bool) -> Flow:
    """For the input or member with this number."""
    return Flow(4 << number, 4 << number, in_example)


def joined(flows: Iterable[Flow]) -> Flow:
    total = NEVER
    for flow in flows:
        total |= flow
    return total
