"""What one attempt at a trace tells the next, and the user."""

from dataclasses import dataclass, field

from ...._findings import codes
from ...._findings.errors import Unsupported
from ...._findings.finding import Finding, Location
from ...._ir.graph import Call, Value


class Retry(BaseException):
    """The `Notes` have changed. Half a graph can't be taken back, so the trace starts over."""


class Unexportable(Unsupported):
    """The refusal of what a graph can't hold. `call` is the call of the Function that it lies in, if any."""

    call: Call | None = None


def unexportable(reason: str, where: Location | None, help: str = "") -> Unexportable:
    advice = help or "Ship to .pt, which keeps branches and loops as they are."
    return Unexportable(codes.CONSTRUCT(f"an exported graph can't hold this: {reason}", where, help=advice))


@dataclass
class Notes:
    # The branches, loops and operators that didn't fit the graph, and are taken as in the example, under a guard.
    fixed: set[tuple[type, Location]] = field(default_factory=set)
    # The loops whose first iteration runs apart.
    peeled: set[tuple[type, Location]] = field(default_factory=set)
    # Each with the call of the Function that it lies in, if any.
    assumptions: dict[tuple[Call | None, str], None] = field(default_factory=dict)
    # By the message of a guard: what to tell the user if the example itself breaks it.
    refusals: dict[str, Finding] = field(default_factory=dict)
    # The members that are overwritten in place, because a backward saves them.
    in_place: set[Value] = field(default_factory=set)
    # Whether the numbers that the model may assign to its attributes are taken to stay as they are.
    steady_numbers: bool = False
    # Whether the model's course depends on strides, and on which of its inputs are one tensor.
    asks_layout: bool = False
    asks_identity: bool = False

    def assume(self, call: Call | None, text: str, where: Location) -> str:
        message = f"{text} ({where.quoted})"
        self.assumptions[call, message] = None
        return message

    def of(self, call: Call | None) -> list[str]:
        return [text for owner, text in self.assumptions if owner is call]
