"""Notes why a parameter may not be training, and tells of it only if it stays untrained."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..._findings.finding import Finding
from .. import codes
from ..evidence import values
from ..evidence.graph import leaves
from ..evidence.sites import Site
from ..probes.stamps import made_at
from ..run import Backward, Run
from ..training import Optimiser
from ..wording import count, listed
from . import flat, unapplied, unreached
from .cuts import Cuts
from .flat import FlatNodes
from .unregistered import SUBJECT, Unregistered

# A part of a model may be held back for a warm-up, so nothing is told during the run before this many steps.
_PATIENCE = 200
_FEWEST_STEPS = 3


@dataclass(eq=False)
class _Suspect:
    """A parameter that may not be training. This outlives the tensor, which is usually gone when the run ends."""

    reference: "weakref.ref[torch.Tensor]"
    name: str
    finding: Finding
    # Its bytes, unless weight decay may change them. A change shows that something else updates it.
    fingerprint: int | None
    in_optimizer: bool
    since: int
    # Whether `finding` rests on evidence, and so shouldn't give way to a later one.
    firm: bool = True


class Untrained:
    def __init__(
        self, run: Run, cuts: Cuts, gradient_norms: Callable[[], dict[int, float]], bypassed: set[Site]
    ) -> None:
        self._run, self._cuts, self._gradient_norms = run, cuts, gradient_norms
        self._suspects: dict[int, _Suspect] = {}
        self._told: list[tuple[Finding, list[_Suspect]]] = []
        # By optimizer: in how many steps its parameters got a gradient before its first update.
        self._idle: dict[Optimiser, int] = {}
        self._nested: set[int] = set()
        self._bypassed = bypassed

    def nested_backward(self, backward: Backward) -> None:
        self._nested.update(map(id, leaves(backward.graph.children)))

    def _suspect(self, leaf: torch.Tensor, finding: Finding | None, *, firm: bool = True, decays: bool = False) -> None:
        old = self._suspects.get(id(leaf))
        old = old if old is not None and old.reference() is leaf else None
        if finding is None or (old is not None and (old.firm or not firm)) or len(self._suspects) > 4096:
            return
        fingerprint = None if decays or not values.is_readable(leaf) else values.fingerprint(leaf)
        self._suspects[id(leaf)] = _Suspect(
            weakref.ref(leaf),
            self._run.training.name_of(leaf),
            finding,
            old.fingerprint if old and not decays else fingerprint,
            id(leaf) in self._run.training.owners(),
            old.since if old else self._run.step,
            firm,
        )

    def _waiting(self) -> list[torch.Tensor]:
        """The optimizers' parameters that have had no gradient yet."""
        training = self._run.training
        return [p for o in training.optimisers for p in o.parameters if p.requires_grad and not training.is_fed(p)]

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting())

    def survey(self, backward: Backward, flats: FlatNodes) -> None:
        """After a deep backward."""
        run, owners = self._run, self._run.training.owners() | self._run.training.graph_owners()
        reached = {id(leaf): leaf for leaf in leaves(backward.graph.children)}
        waiting = self._waiting()
        strays = [leaf for key, leaf in reached.items() if key not in owners and not run.training.leaf(leaf).trained]
        # A gradient that is gone by now was taken by a hook, as those of sharding and of updates in backward do.
        strays = [leaf for leaf in strays if leaf.grad is not None]
        if not (waiting or (strays and owners)):
            return
        survey = Unregistered(run, run.look(), backward.graph)
        for leaf in strays if owners else ():
            if id(leaf) not in self._suspects:
                self._suspect(leaf, survey.reason(leaf))
        for parameter in waiting:
            whole = run.training.in_graphs(parameter)
            if id(whole) in reached or id(whole) in self._nested:
                node = flats.blocking(whole)
                if node is not None and not self._bypassed.intersection(made_at(node)[:1]):
                    self._suspect(parameter, flat.finding(node, SUBJECT, parameter), decays=True)
                elif (
                    node is None and parameter.dim() > 1 and values.is_float(parameter) and not parameter.detach().any()
                ):
                    self._suspect(parameter, flat.all_zeros(run, parameter, SUBJECT))
            else:
                finding, firm = unreached.reason(
                    run, self._cuts, parameter, owners[id(parameter)], survey, bool(strays)
                )
                self._suspect(parameter, finding, firm=firm)

    def forget_tensors(self) -> None:
        self._suspects.clear()
        self._told.clear()

    def step_ended(self) -> None:
        run, norms = self._run, self._gradient_norms()
        self._nested.clear()
        for optimiser in run.training.optimisers:
            if not optimiser.updates and any(0 < norms.get(id(p), 0) < float("inf") for p in optimiser.parameters):
                self._idle[optimiser] = self._idle.get(optimiser, 0) + 1
                if self._idle[optimiser] == 8:
                    finding = unapplied.never_stepped(run, optimiser)
                    for parameter in optimiser.parameters:
                        if norms.get(id(parameter)) and not run.training.leaf(parameter).trained:
                            self._suspect(parameter, finding, firm=False)
        if run.step & (run.step - 1) == 0 or run.step in (_FEWEST_STEPS, 12, 24, 48):
            self._drop_changed()
        if run.step == 12 and any(not suspect.firm for suspect in self._suspects.values()):
            run.schedule.request_deep()
        if run.step % _PATIENCE == 0 and not run.ledger.has_error_in():
            self._tell(final=False)

    def updating(self, optimiser: Optimiser) -> None:
        """When an optimizer is about to read the gradients, or with a closure, has read them."""
        self._idle.pop(optimiser, None)
        leaf_of, parameters = self._run.training.leaf, optimiser.parameters
        optimiser.empty_updates = 0 if any(p.grad is not None for p in parameters) else optimiser.empty_updates + 1
        if optimiser.empty_updates == _FEWEST_STEPS < optimiser.updates:
            self._run.training.start_afresh(parameters)
        waiting = [p for p in parameters if p.requires_grad and not leaf_of(p).trained]
        if waiting and optimiser.rate == 0:
            if optimiser.updates == 4 * _FEWEST_STEPS:
                finding = unapplied.zero_rate(self._run, optimiser)
                for parameter in filter(self._run.training.is_fed, waiting):
                    self._suspect(parameter, finding)
            return
        for parameter in waiting:
            key, grad = id(parameter), parameter.grad
            suspect = self._suspects.get(key)
            numbers = values.dense_part(grad)
            if grad is not None and (numbers is None or numbers.detach().any()):
                leaf_of(parameter).trained = True
                self._suspects.pop(key, None)
            elif self._gradient_norms().get(key) and not (suspect and suspect.firm):
                self._suspect(parameter, unapplied.cleared(self._run, optimiser), decays=True)
            elif suspect is not None and suspect.finding.code == codes.NOT_APPLIED.number and not suspect.firm:
                del self._suspects[key]

    def _drop_changed(self) -> None:
        owners = self._run.training.owners()
        for key, suspect in list(self._suspects.items()):
            tensor = suspect.reference()
            if tensor is None:
                # One that is gone so soon was no lasting parameter.
                if self._run.step - suspect.since < _FEWEST_STEPS:
                    del self._suspects[key]
                continue
            compared = suspect.fingerprint is not None and values.is_readable(tensor)
            changed = compared and values.fingerprint(tensor) != suspect.fingerprint
            if changed or not tensor.requires_grad or (key in owners and not suspect.in_optimizer):
                del self._suspects[key]

    def _tell(self, *, final: bool) -> None:
        run = self._run
        self._drop_changed()
        current = set(self._suspects.values())
        for finding, suspects in list(self._told):
            if current.isdisjoint(suspects):
                self._told.remove((finding, suspects))
                run.ledger.withdraw(finding, f"it has begun to train by step {run.step}")
        groups: dict[Finding, list[_Suspect]] = {}
        for suspect in self._suspects.values():
            if run.step - suspect.since >= (_FEWEST_STEPS if final else _PATIENCE // 2):
                groups.setdefault(suspect.finding, []).append(suspect)
        # New parameters that no optimizer has are the other half of old ones that it has in vain.
        explained = any(f.code == codes.NOT_OPTIMISED.number and group[0].in_optimizer for f, group in groups.items())
        for finding, group in groups.items():
            waits = finding.code == codes.NOT_APPLIED.number and not group[0].firm
            if (explained and not group[0].in_optimizer) or (waits and run.step - group[0].since < 4):
                continue
            names = listed([suspect.name for suspect in group])
            subject = f"{names} did not train in {count(run.step - final, 'step')}"
            if group[0].since > 16:
                subject = f"{names} did not train from step {group[0].since} on"
            told = replace(finding, message=finding.message.replace(SUBJECT, subject, 1))
            if not any(suspects[0] in group for _, suspects in self._told):
                self._told.append((told, group))
                run.ledger.add(told, group[0].since, counted=False)

    def run_ended(self) -> None:
        # After an error, missing gradients are a consequence, except in a model that was set up later.
        if (trouble := self._run.ledger.last_trouble()) is not None:
            later = self._run.training.first_optimiser_after(trouble)
            self._suspects = {key: s for key, s in self._suspects.items() if later is not None and s.since >= later}
            self._told.clear()
        self._tell(final=True)
