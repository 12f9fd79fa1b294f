"""Decides which of a call's tensors are checked as one."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._contract import codes
from .._findings.finding import Finding, defined_at
from .._objects.trees import tensors_in
from .._torch_private.functions import storage_id
from .._torch_private.swapping import can_swap
from .isolation import State
from .mapping import Gradients, noise
from .outcome import same
from .pair import flat, length
from .subject import Subject
from .ties import Ties, addresses, is_dense, overlap, root_of
from .touched import touched


class Sharing:
    """Finds the arguments that are one tensor.

    An argument that the Function also reaches by itself is always one tensor with what it reaches.

    Other aliases are one tensor only if the Function notices. If it doesn't, separate copies check more: f(x, x) would
    hide two gradients that are swapped.
    """

    def __init__(self, function: Any, args: tuple[Any, ...], sources: list[int], state: State) -> None:
        self._function, self._args, self._state = function, args, state
        used = touched(plain := self._subject(sources, Ties()))
        state.adopt(used)
        nested = tensors_in([arg for arg in args if not isinstance(arg, Tensor)])
        around = state.surroundings
        certain = [*used, *nested, *(t for key, t in around.tensors.items() if key in around.in_modules)]
        storages = {storage_id(arg) for arg in args if is_dense(arg)}

        def aliases(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor for tensor in tensors if is_dense(tensor) and storage_id(tensor) in storages]

        stuck = {id(root_of(tensor)) for tensor in aliases(certain) if not can_swap(tensor)}
        # With any of these, the Function would see two tensors where there is one, so no run would mean anything.
        self.obstacles = [self._stuck(plain.argument_names[i]) for i in sources if id(root_of(args[i])) in stuck]
        certain, possible = (list(filter(can_swap, aliases(some))) for some in (certain, [*around.tensors.values()]))
        self._apart, self._joined = Ties(args, certain), Ties(args, [*certain, *possible], all_aliases=True)

    def _stuck(self, name: str) -> Finding:
        return codes.UNDECIDED(
            f"{self._function.__name__}'s gradient for {name} could not be checked: forward also reaches that tensor "
            "in another way, and PyTorch won't let it take other values",
            defined_at(self._function.forward),
            help="Use a plain tensor, without retain_grad(), and check outside a profiler.",
        )

    def _subject(self, sources: list[int], ties: Ties) -> Subject:
        supplies = ties.supplies(self._args)
        return Subject(self._function, supplies, [i for i in sources if supplies[i] is not None], self._state, ties)

    def subject(self, sources: list[int]) -> Subject:
        apart = self._subject(sources, self._apart)
        if len(self._joined) == len(self._apart) and not self._shares_memory():
            return apart
        joined = self._subject(sources, self._joined)
        try:
            return joined if self._notices(apart, joined) else apart
        finally:
            self._state.restore()

    def _shares_memory(self) -> bool:
        storages = [storage_id(arg) for arg in self._args if is_dense(arg)]
        return len(set(storages)) < len(storages)

    def _run(self, subject: Subject) -> tuple[list[Tensor], Gradients] | None:
        self._state.restore()
        with contextlib.suppress(Exception):
            subject.survey()
            self._state.restore()
            with subject.running(subject.point) as run:
                outputs = [output.detach().to_dense().clone() for output in run.outputs]
                return outputs, run.pull_back([noise(output, 0) for output in outputs])
        return None

    def _notices(self, apart: Subject, joined: Subject) -> bool:
        first, second = self._run(apart), self._run(joined)
        if first is None or second is None:
            return second is not None
        if len(first[0]) != len(second[0]) or not same(first[0], second[0]):
            return True
        (a, size), (b, _) = self._total(apart, first[1]), self._total(joined, second[1])
        rounding = 100 * max(torch.finfo(x.dtype).eps for x in apart.point)
        return abs(a - b) > rounding * size or self._pools(apart, first[1]) or self._reads_an_alias(apart, joined)

    def _total(self, subject: Subject, grads: Gradients) -> tuple[float, float]:
        """The gradients summed with a weight for each place in memory, whichever tensor holds it. And their size."""
        supplies, terms = subject.ties.supplies(self._args), [torch.zeros(1, dtype=torch.float64)]
        for position, grad in zip(subject.sources, grads, strict=True):
            if grad is not None:
                places = addresses(supplies[position]).repeat_interleave(2 if grad.is_complex() else 1)
                terms.append(flat(grad) * (places.double().square() + 1).sin())
        return float(torch.cat(terms).sum()), length(torch.cat(terms))

    def _pools(self, apart: Subject, grads: Gradients) -> bool:
        """Whether backward gives nothing to one name of a tensor, as when it gives the whole gradient to another."""
        tensors = [self._args[position] for position in apart.sources]
        for index, (tensor, grad) in enumerate(zip(tensors, grads, strict=True)):
            others = [t for k, t in enumerate(tensors) if k != index and root_of(t) is root_of(tensor)]
            if (grad is None or not grad.any()) and any(overlap(tensor, other) for other in others):
                return True
        return False

    def _reads_an_alias(self, apart: Subject, joined: Subject) -> bool:
        """Whether forward reads an argument only through something else in its memory, such as a flat buffer."""
        slots = joined.ties.reached_slots().intersection(apart.sources, joined.sources)
        return any(not self._matters(apart, slot) and self._matters(joined, slot) for slot in sorted(slots))

    def _matters(self, subject: Subject, slot: int) -> bool:
        moved = [x + noise(x, 1).abs() if i == slot else x for i, x in zip(subject.sources, subject.point, strict=True)]
        results = []
        for point in (subject.point, moved):
            self._state.restore()
            try:
                results.append(subject.values(point))
            except Exception:
                return True
        return not all(map(torch.equal, *results))
