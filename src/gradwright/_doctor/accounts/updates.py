"""Which backward passes feed each update of an optimizer.

A gradient is read before and after each backward and each update. What differs between two readings says whether it
was cleared, added to or replaced, whichever call did that. A loop's order shows at once, so an optimizer is followed
only for its first updates.
"""

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..evidence import values
from ..evidence.graph import leaves
from ..evidence.sites import Stack
from ..run import Backward, Pass, Run
from ..training import Optimiser
from . import clearing

_MOST_UPDATES, _MOST_STEPS, _MOST_PASSES = 16, 512, 64
# A mistake in a loop shows in this many updates. One that shows less often may be a choice.
_OFTEN = 3


class _Reading(NamedTuple):
    norm: float
    address: int


@dataclass(eq=False)
class _Contribution:
    """What one backward added to the gradients."""

    record: Pass
    # The optimizers to whose parameters it added, and those that have applied it.
    reached: set[Optimiser] = field(default_factory=set)
    applied: set[Optimiser] = field(default_factory=set)
    # Whether the weights were moved by hand after it, as in sharpness-aware training.
    used: bool = False
    # Whether it was added to gradients of which a part had been applied by then.
    follows_an_update: bool = False


@dataclass(frozen=True)
class _Loss:
    """What a deep step has shown of the loss behind one call of backward."""

    # The optimizer of the parameter that was used last, such as a discriminator's in a generator's loss.
    nearest: int | None
    # Whether it gives a gradient to anything but parameters, which is then what it may be for.
    has_inputs: bool


@dataclass
class _Account:
    """What one parameter's gradient holds."""

    reading: _Reading
    contributions: list[_Contribution] = field(default_factory=list)
    # Whether an update has applied part of it, and whether a backward has added to it since.
    applied: bool = False
    stale: bool = False


@dataclass
class _Book:
    """The accounts of one optimizer, by the id of each parameter."""

    accounts: dict[int, _Account] = field(default_factory=dict)
    # Since the last update: what was cleared without having been applied.
    lost: dict[_Contribution, None] = field(default_factory=dict)
    # The id and fingerprint of one parameter after the latest backward, to show whether the weights move.
    witness: tuple[int, int] | None = None
    untouched: bool = True
    symptoms: collections.Counter[object] = field(default_factory=collections.Counter)


def _read(optimiser: Optimiser) -> dict[int, _Reading]:
    """The gradients that aren't None or zero."""
    grads = {id(p): part for p in optimiser.parameters if (part := values.dense_part(p.grad)) is not None}
    norms = values.norms(list(grads.values()))
    return {key: _Reading(n, grad.data_ptr()) for (key, grad), n in zip(grads.items(), norms, strict=True) if n != 0}


def _fingerprint(parameter: torch.Tensor) -> int:
    part = values.dense_part(parameter)
    return 0 if part is None else values.fingerprint(part)


def _has_moved(optimiser: Optimiser, book: _Book) -> bool:
    key, old = book.witness or (0, 0)
    return any(id(parameter) == key and _fingerprint(parameter) != old for parameter in optimiser.parameters)


class Updates:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._books: dict[Optimiser, _Book] = {}
        self._made = 0
        self._losses: dict[Stack, _Loss] = {}
        # By the title of an optimizer: the passes that fed its latest update that was followed.
        self.fed: dict[str, list[Pass]] = {}

    def _followed(self) -> list[tuple[Optimiser, _Book]]:
        run = self._run
        made, self._made = self._made, run.training.made
        if made == self._made and not self._books:
            return []
        young = [
            o for o in run.training.optimisers if o.updates < _MOST_UPDATES and run.step < o.made_in_step + _MOST_STEPS
        ]
        self._books = {optimiser: self._books.get(optimiser) or _Book() for optimiser in young}
        return list(self._books.items())

    def backward_begins(self) -> None:
        for optimiser, book in self._followed():
            readings = _read(optimiser) if book.accounts else {}
            unapplied = {c for a in book.accounts.values() if not a.applied for c in a.contributions}
            if unapplied and _has_moved(optimiser, book):
                for contribution in unapplied:
                    contribution.used = True
            for key, account in list(book.accounts.items()):
                # Whoever changes a gradient that stays knows that it stays.
                if readings.get(key) != account.reading:
                    del book.accounts[key]
                if key not in readings and not account.applied and math.isfinite(account.reading.norm):
                    book.lost.update(dict.fromkeys(account.contributions if len(book.lost) < _MOST_PASSES else ()))
                elif not math.isfinite(account.reading.norm):
                    # GradScaler skips that update.
                    for contribution in account.contributions:
                        contribution.used = True

    def backward_ended(self, backward: Backward) -> None:
        if not self._books:
            return
        contribution = _Contribution(backward.record)
        for optimiser, book in self._books.items():
            fed = set()
            for key, reading in _read(optimiser).items():
                account = book.accounts.get(key)
                if account is None or account.reading != reading:
                    fed.add(key)
                    account = book.accounts.setdefault(key, _Account(reading))
                    account.reading, account.stale = reading, account.applied
                    contribution.follows_an_update |= any(each.applied for each in account.contributions)
                    account.contributions = [*account.contributions[-_MOST_PASSES:], contribution]
            if fed:
                contribution.reached.add(optimiser)
                small = min((p for p in optimiser.parameters if id(p) in fed), key=lambda p: (p.numel() < 4, p.numel()))
                book.witness = id(small), _fingerprint(small)
        if self._run.deep and len(self._losses) < _MOST_PASSES:
            self._losses[backward.record.stack] = self._loss_of(backward)

    def _loss_of(self, backward: Backward) -> _Loss:
        graph, owners = backward.graph, self._run.training.graph_owners()
        uses = (
            (private.sequence_number(user), owners[id(node.variable)].number)
            for node in graph.children
            if private.is_leaf_node(node) and id(node.variable) in owners
            for user in graph.parents[node]
        )
        has_inputs = any(id(leaf) not in owners for leaf in leaves(graph.children))
        return _Loss(max(uses, default=(0, None))[1], has_inputs)

    def updating(self, optimiser: Optimiser) -> None:
        """Clipping may have changed a gradient since the backward. One in other memory is the script's own."""
        book = self._books.get(optimiser)
        if book is None or private.in_backward():
            return
        readings = _read(optimiser)
        book.accounts = {
            key: a for key, a in book.accounts.items() if key in readings and readings[key].address == a.reading.address
        }
        book.untouched = all(readings[key] == account.reading for key, account in book.accounts.items())

    def updated(self, optimiser: Optimiser, has_closure: bool) -> None:
        book = self._books.get(optimiser)
        # Some optimizers gather several gradients before they move the weights.
        if book is None or not ((inside := private.in_backward()) or _has_moved(optimiser, book)):
            return
        stale = {key for key, account in book.accounts.items() if account.stale or (inside and account.applied)}
        contributions = sorted(
            {c for a in book.accounts.values() for c in a.contributions}, key=lambda c: c.record.step
        )
        if stale:
            self._count(book, "stale", lambda: clearing.not_cleared(self._run, optimiser, stale))
        elif not inside:
            self._judge_strangers(optimiser, book)
            if not has_closure and contributions:
                self._judge_lost(optimiser, book, contributions[-1])
        for contribution in contributions:
            contribution.applied.add(optimiser)
        if contributions and len(self.fed) < _MOST_UPDATES:
            self.fed[optimiser.title] = [contribution.record for contribution in contributions]
        book.lost.clear()
        # The update itself may have changed the gradients.
        book.accounts = {key: _Account(reading, applied=True) for key, reading in _read(optimiser).items()}

    def _count(self, book: _Book, symptom: object, finding: Callable[[], Finding | None]) -> None:
        book.symptoms[symptom] += 1
        is_spoiled = not all(math.isfinite(account.reading.norm) for account in book.accounts.values())
        if book.symptoms[symptom] == _OFTEN and not is_spoiled and (found := finding()):
            self._run.ledger.add(found, self._run.step - 1, counted=False)

    def _judge_strangers(self, optimiser: Optimiser, book: _Book) -> None:
        """A loss that only passes through these parameters, to train others, and is still in their gradients."""
        for account in book.accounts.values():
            if len(account.contributions) < 2:
                continue
            first, last = account.contributions[0], account.contributions[-1]
            loss = self._losses.get(first.record.stack)
            passes_through = loss is not None and loss.nearest == optimiser.number
            is_own = not last.applied and last.reached.isdisjoint(first.applied)
            if (
                passes_through
                and first.applied
                and last.follows_an_update
                and is_own
                and first.record.stack != last.record.stack
            ):
                arguments = self._run, optimiser, min(first.applied, key=lambda o: o.number), first.record, last.record
                self._count(book, "stranger", functools.partial(clearing.of_another_loss, *arguments))
                return

    def _judge_lost(self, optimiser: Optimiser, book: _Book, kept: _Contribution) -> None:
        """Passes that were cleared again before anything could have used them."""
        lost = [c for c in book.lost if not (c.applied or c.used) and c.reached == {optimiser}]
        lost = [c for c in lost if (loss := self._losses.get(c.record.stack)) and not loss.has_inputs]
        if lost and len(lost) == len(book.lost) and not any(lost[0] in a.contributions for a in book.accounts.values()):
            arguments = self._run, optimiser, [c.record for c in lost], kept.record, book.untouched
            self._count(book, (lost[0].record.stack, len(lost)), functools.partial(clearing.thrown_away, *arguments))
