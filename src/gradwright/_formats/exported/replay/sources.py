"""The inputs and members of a model, as its trace starts from them, and what is checked about them at its end."""

import itertools
from typing import Any

import torch

from ...._ir.graph import Value
from ...._objects.trees import leaves
from ...._torch_private.tracing import named_leaves
from . import questions
from .attempts import Retry
from .flow import NEVER, source
from .memory import Cell, Ref
from .numbers import compute
from .replayer import Replayer
from .saving import keepers_of


class Sources:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self._tensors: list[torch.Tensor] = []
        self._members: dict[Value, Cell] = {}

    def add(self, param: Value, tensor: torch.Tensor, in_example: bool, *, changes: bool, is_member: bool) -> Ref:
        """`in_example` says whether it requires a gradient there, and `changes` whether the model overwrites it."""
        replayer = self.replayer
        flow = source(len(self._tensors), in_example) if in_example or replayer.differentiable else NEVER
        self._tensors.append(tensor)
        in_place = param in replayer.notes.in_place
        # Backward may need the values that are overwritten at the end.
        ref = replayer.memory.new(tensor.clone() if changes and not in_place else tensor, flow)
        ref.place.cell.home, ref.place.cell.own = tensor if in_place else None, flow.reach
        if is_member and changes:
            self._members[param] = ref.place.cell
        return ref

    def conditions(self, arguments: dict[str, Any]) -> list[str]:
        """What the program must check for the model's answers to hold. `arguments` are the example's."""
        notes, found = self.replayer.notes, []
        tensors = [(name, leaf) for name, leaf in named_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        if notes.asks_layout:
            found += [f"{name}.is_contiguous()" for name, _ in tensors]
        if notes.asks_identity:
            for (first, a), (second, b) in itertools.combinations(tensors, 2):
                if (a.dtype, a.dim()) == (b.dtype, b.dim()):
                    found.append(f"{first} {'is' if a is b else 'is not'} {second}")
        return found

    def finish(self, results: list[Any]) -> None:
        """`results` are all that leaves the call, with any state that it assigns."""
        if not self.replayer.differentiable:
            return
        self._find_saved_members()
        unsure = 0
        for flow in map(self.replayer.flow, leaves(results)):
            unsure |= flow.reach & ~flow.sure
        for side in self.replayer.sides_without_gradient:
            numbers = [n for n in range(len(self._tensors)) if side.missed & unsure & source(n, False).reach]
            if numbers:
                needed = questions.any_needs_gradient([self._tensors[n] for n in numbers], example=False)
                fine = compute("not", [compute("and", [side.taken, needed])])
                text = "nothing that needs a gradient is used only on the side of this branch that isn't taken"
                advice = "It would get zeros where eager gives None. Ship to .pt, or turn its requires_grad off."
                self.replayer.demand(fine, text, side.location, advice)

    def _find_saved_members(self) -> None:
        """A member that is both saved for backward and overwritten must be one tensor throughout, as in eager."""
        replayer = self.replayer
        found = {
            param
            for param, cell in self._members.items()
            if cell.written_at and not cell.needs_copy and (cell.was_kept or keepers_of(cell))
        }
        if not replayer.autograd_runs and not found <= replayer.notes.in_place:
            replayer.notes.in_place |= found
            raise Retry
