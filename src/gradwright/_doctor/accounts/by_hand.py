"""A loop with no optimizer, which moves its weights along their gradients and never clears those."""

import math
import weakref

import torch

from .. import codes
from ..evidence import source, values
from ..run import Backward, Run

_MOST_STEPS, _MOST_LEAVES, _SAMPLE = 8, 32, 64
_OFTEN = 3


def _sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    readable = values.is_float(tensor) and tensor.is_contiguous() and not tensor.is_complex()
    return (
        tensor.detach().view(-1)[:_SAMPLE].to("cpu", torch.float64, copy=True)
        if readable and tensor is not None
        else None
    )


class UpdatesByHand:
    def __init__(self, run: Run) -> None:
        self._run = run
        # After the latest backward: each leaf, with a few of its values and of its gradient's.
        self._before: list[tuple[weakref.ref[torch.Tensor], torch.Tensor, torch.Tensor]] = []
        # For each step in which the weights moved along a gradient that then stayed: by how much of it.
        self._rates: list[float] = []

    def forget_tensors(self) -> None:
        self._before = []

    def backward_ended(self) -> None:
        run, self._before = self._run, []
        if run.training.made or run.step > _MOST_STEPS:
            return
        for leaf in list(run.training.leaves.values())[:_MOST_LEAVES]:
            tensor = leaf.reference()
            if tensor is not None and tensor.is_leaf:
                weights, grad = _sample(tensor), _sample(tensor.grad)
                if weights is not None and grad is not None:
                    self._before.append((leaf.reference, weights, grad))

    def backward_begins(self, backward: Backward) -> None:
        moves, grads = [], []
        for reference, old_weights, old_grad in self._before:
            tensor = reference()
            weights, grad = (_sample(tensor), _sample(tensor.grad)) if tensor is not None else (None, None)
            if weights is None or grad is None or weights.shape != old_weights.shape or not torch.equal(grad, old_grad):
                continue
            if not torch.equal(weights, old_weights):
                moves.append(weights - old_weights)
                grads.append(grad)
        if not moves:
            return
        move, along = torch.cat(moves), torch.cat(grads)
        rate = float(move @ along / (along @ along))
        if (move - rate * along).norm() < 0.05 * move.norm():
            self._rates.append(rate)
        is_steady = len(self._rates) == _OFTEN and all(math.isclose(r, rate, rel_tol=0.05) for r in self._rates)
        if is_steady and not self._run.ledger.has(codes.NOT_CLEARED.kind):
            self._report(backward)

    def _report(self, backward: Backward) -> None:
        run = self._run
        update = source.find(run.user.files, lambda s: s.mentions("grad") and any(source.stores_in(s)))
        if update is not None:
            finding = codes.NOT_CLEARED(
                "the gradients are not cleared after the update, so each update applies the earlier ones again",
                update.at(),
                related=tuple(filter(None, [backward.record.at("this adds to them")])),
                help="After the update, set each .grad to None.",
            )
            run.ledger.add(finding, run.step, counted=False)
