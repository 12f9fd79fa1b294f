"""What earlier attempts at one capture have learnt.

Capture is optimistic: it stages each branch and loop on a symbolic value. When one turns out not to fit the IR, it
notes that here and starts over, which is simpler and safer than undoing half a recording.
"""

import enum
from dataclasses import dataclass, field


class Restart(BaseException):
    """Not an `Exception`, so that it passes through the user's `except` clauses."""


class Outdated(BaseException):
    """A recording has read a size or number that an earlier one left behind."""


class Staging(enum.IntEnum):
    STAGED = 0
    # A loop whose first iteration runs apart, because it gives some variable its type.
    PEELED = 1
    # A branch taken as in the example, or a loop unrolled, under a guard.
    FROZEN = 2


@dataclass(frozen=True)
class Fork:
    """A branch or loop in the source."""

    node: object
    is_loop: bool = False


@dataclass
class Policy:
    levels: dict[Fork, Staging] = field(default_factory=dict)
    # Loops of a known length that may end early, depending on a symbolic value.
    forced: set[Fork] = field(default_factory=set)
    # By the expression that creates a list: True if the list grows in staged code, False if it must stay plain.
    growing_lists: dict[object, bool] = field(default_factory=dict)
    # The functions and statements that are recorded once with an optional tensor, and once with None.
    splits: set[Fork] = field(default_factory=set)
    # The last resort, for code that chokes on symbolic values: stage nothing, and guard everything that is read.
    concrete: bool = False

    def level(self, fork: Fork) -> Staging:
        return Staging.FROZEN if self.concrete else self.levels.get(fork, Staging.STAGED)

    def learnt(self) -> tuple[object, ...]:
        return dict(self.levels), set(self.forced), dict(self.growing_lists), set(self.splits)

    def is_frozen(self, fork: Fork) -> bool:
        return self.level(fork) is Staging.FROZEN

    def give_up(self, fork: Fork, *, entirely: bool = False) -> Restart:
        peel = fork.is_loop and self.level(fork) is Staging.STAGED and not entirely
        self.levels[fork] = Staging.PEELED if peel else Staging.FROZEN
        return Restart()
