"""Which of the tensors that a Function reaches are one and the same.

A Function is recorded on copies of its arguments. But a parameter that is passed to `apply` may also be reached through
a module or a closure, and then both ways must lead to one tensor: otherwise a backward that runs the module again, and
differentiates by its argument, would find no gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


class FoundSameTensor(BaseException):
    """The recording has taken one tensor for two, and starts over. It passes through the user's `except` clauses."""


@dataclass(eq=False)
class Identities:
    """What the recordings of one call have found out. An index is that of a hole in the call's template."""

    # Tensors that are no argument, and that the Function reads from elsewhere.
    lifted: list[torch.Tensor] = field(default_factory=list)
    # Arguments that the Function also reads from elsewhere.
    shared: dict[int, torch.Tensor] = field(default_factory=dict)
    # Whether the Function differentiates by an argument. Its recording then holds only for calls in which the same
    # arguments repeat, and in which no other argument is among `outside`.
    matter: bool = False
    # If they `matter`: for each argument that repeats an earlier one, the index of that.
    repeats: dict[int, int] = field(default_factory=dict)

    @property
    def outside(self) -> list[torch.Tensor]:
        return [*self.lifted, *self.shared.values()]

    def note_reached(self, tensor: torch.Tensor, arguments: Sequence[Any], world: Any) -> None:
        """The Function has read `tensor` from elsewhere. Raises `FoundSameTensor` if it is also among `arguments`."""
        if not any(argument is tensor for argument in arguments):
            return
        for index, argument in enumerate(arguments):
            # A module's other parameters would each cost another start.
            if argument is tensor or (isinstance(argument, torch.nn.Parameter) and argument in world):
                self.shared[index] = argument
        raise FoundSameTensor

    def note_differentiated(self, arguments: Sequence[Any]) -> None:
        """The Function differentiates by an input. Raises `FoundSameTensor` if any of `arguments` is there twice."""
        if self.matter:
            return
        self.matter = True
        first: dict[int, int] = {}
        for index, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor) and first.setdefault(id(argument), index) != index:
                self.repeats[index] = first[id(argument)]
        if self.repeats:
            raise FoundSameTensor
