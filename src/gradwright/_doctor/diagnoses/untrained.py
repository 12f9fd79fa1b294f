"""Parameters that never train. Reasons are noted in deep steps, and told only if the parameter stays untrained."""

import ast
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..._findings.finding import Finding
from .. import codes
from ..evidence import source, values
from ..evidence.graph import leaves
from ..evidence.sites import Site, Stack, place, places
from ..probes.stamps import made_at
from ..run import Backward, Run
from ..training import Optimiser
from ..wording import count, listed
from . import flat
from .cuts import Cuts
from .flat import FlatNodes
from .unregistered import SUBJECT, Unregistered

# A part of a model may be held back for a warm-up, so nothing is told during the run before this many steps.
_PATIENCE = 200
_FEWEST_STEPS = 3


@dataclass(eq=False)
class _Suspect:
    """It outlives its tensor, which is usually gone by the time that the run has ended."""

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
        self._remade: dict[Site, tuple[int, int]] = {}

    def nested_backward(self, backward: Backward) -> None:
        self._nested.update(map(id, leaves(backward.graph.children)))

    def _is_fed(self, parameter: torch.Tensor) -> bool:
        leaf = self._run.training.leaf(parameter)
        return leaf.fed or leaf.trained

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

    def survey(self, backward: Backward, flats: FlatNodes) -> None:
        """After a deep backward."""
        run, owners = self._run, self._run.training.owners()
        reached = {id(leaf): leaf for leaf in leaves(backward.graph.children)}
        waiting = [p for o in run.training.optimisers for p in o.parameters if p.requires_grad and not self._is_fed(p)]
        strays = [leaf for key, leaf in reached.items() if key not in owners and key not in self._suspects]
        if not (waiting or (strays and owners)):
            return
        survey = Unregistered(run, run.look())
        for leaf in strays if owners else ():
            self._suspect(leaf, survey.reason(leaf))
        for parameter in waiting:
            if id(parameter) in reached or id(parameter) in self._nested:
                node = flats.blocking(parameter)
                if node is not None and not self._bypassed.intersection(made_at(node)[:1]):
                    self._suspect(parameter, flat.finding(node, SUBJECT), decays=True)
            else:
                finding, firm = self._unreached(parameter, owners[id(parameter)], survey, bool(strays))
                self._suspect(parameter, finding, firm=firm)

    def _unreached(
        self, parameter: torch.Tensor, optimiser: Optimiser, survey: Unregistered, has_strays: bool
    ) -> tuple[Finding, bool]:
        run, cuts, module = self._run, self._cuts, survey.module_of(parameter)
        built = optimiser.made_at and replace(optimiser.made_at, note=f"{optimiser.title} was built here")
        if (replaced := run.training.replaced.get(id(parameter))) and has_strays:
            in_function = replaced[0].code.co_name != "<module>"
            return codes.NOT_OPTIMISED(
                f"this line replaces parameters after {optimiser.title} was built: it keeps updating the old ones, "
                "and the new ones never train",
                place(replaced),
                related=places(None, place(replaced[1:], "called from here") if in_function else None, built),
                help="Build the optimizer after this line, or copy into the old parameter under torch.no_grad().",
            ), True
        if cut := cuts.guilty(parameter):
            freeze = "If that is on purpose, requires_grad_(False) says so."
            finding = cut.finding(SUBJECT, freeze)
            on_purpose = (
                module is not None and not module.training and (cut.how == "no_grad" or cut.operation == "detach")
            )
            return replace(finding, severity="note") if on_purpose else finding, True
        if has_strays and not any(map(self._is_fed, optimiser.parameters)):
            return codes.NOT_OPTIMISED(
                f"{optimiser.title} trains nothing: the loss comes from other parameters than those it was given",
                optimiser.made_at,
                help="Build it from the model that is trained, after that has been made, copied, loaded or wrapped.",
            ), False
        for use in cuts.dropped:
            for site in use.stack if use.sources & cuts.bit(parameter) else ():
                statement = source.statement_at(site)
                bare = statement and isinstance(statement.node, ast.Expr) and not any(source.stores_in(statement))
                if bare and site.code.co_name == "forward":
                    message = f"{SUBJECT}: this line throws its result away"
                    return codes.CUT(message, site.at(), help="Assign the result, and go on with it."), True
        if has_strays and cuts.used & cuts.bit(parameter) and (wrapping := self._wrapping_line()):
            message = f"{SUBJECT}: wrapping a result in a new Parameter or Variable starts a new graph"
            return codes.CUT(message, wrapping.at(), help="Use the result as it is."), True
        used = (
            "what comes of that never reaches the loss"
            if cuts.used & cuts.bit(parameter)
            else "forward makes no use of that"
        )
        advice = "If that is a slip, look for a layer that is skipped, or for another that is used twice."
        return codes.CUT(f"{SUBJECT}: {used}", optimiser.made_at, help=advice, severity="note"), False

    def _wrapping_line(self) -> source.Statement | None:
        """No function mode hears of these two constructors."""

        def wraps(statement: source.Statement) -> bool:
            function = statement.function
            repeated = function.name == "forward" if function else any(isinstance(n, ast.For) for n in statement.around)
            return repeated and bool(statement.calls("Parameter", "Variable"))

        return source.find(self._run.user.files, wraps)

    def layer_made(self, stack: Stack) -> None:
        """A forward pass may make a layer anew in each step."""
        run = self._run
        site = next((site for site in stack if site.code.co_name != "__init__"), None)
        if site is None or site.code.co_name != "forward":
            return
        statement = source.statement_at(site)
        last, steps = self._remade.get(site, (0, 0))
        if run.step > last and statement and not statement.calls("deepcopy", "functional_call"):
            self._remade[site] = (run.step, steps + 1)
            # With an optimizer for each step, a model is fitted inside the forward pass.
            if steps + 1 == 8 and 0 < run.training.made < 4:
                message = "this line makes new parameters in each forward pass, so they never train"
                run.report(codes.NOT_OPTIMISED(message, site.at(), help="Make the layer once, in __init__."))

    def step_ended(self) -> None:
        run, norms = self._run, self._gradient_norms()
        self._nested.clear()
        for optimiser in run.training.optimisers:
            if not optimiser.updates and any(0 < norms.get(id(p), 0) < float("inf") for p in optimiser.parameters):
                self._idle[optimiser] = self._idle.get(optimiser, 0) + 1
                if self._idle[optimiser] == 8:
                    self._never_stepped(optimiser)
        if run.step & (run.step - 1) == 0 or run.step in (_FEWEST_STEPS, 12, 24, 48):
            self._drop_changed()
        if run.step == 12 and any(not suspect.firm for suspect in self._suspects.values()):
            run.schedule.request_deep()
        if run.step % _PATIENCE == 0 and not run.ledger.has_error_in():
            self._tell(final=False)

    def _never_stepped(self, optimiser: Optimiser) -> None:
        run = self._run
        bare = source.find(
            run.user.files, lambda s: isinstance(s.node, ast.Expr) and source.last_name(s.node.value) == "step"
        )
        cause = bare.at() if bare else run.passes[-1].at() if run.passes else None
        finding = codes.NOT_APPLIED(
            f"{SUBJECT}: there are gradients, but the step() of {optimiser.title} is never called",
            cause,
            related=places(cause, optimiser.made_at and replace(optimiser.made_at, note="built here")),
            help="Add the parentheses." if bare else "Call step() after backward().",
        )
        for parameter in optimiser.parameters:
            if self._gradient_norms().get(id(parameter)) and not run.training.leaf(parameter).trained:
                self._suspect(parameter, finding, firm=False)

    def updating(self, optimiser: Optimiser) -> None:
        """When an optimizer is about to read the gradients, or with a closure, has read them."""
        self._idle.pop(optimiser, None)
        leaf_of = self._run.training.leaf
        for parameter in [p for p in optimiser.parameters if p.requires_grad and not leaf_of(p).trained]:
            key, grad = id(parameter), parameter.grad
            suspect = self._suspects.get(key)
            numbers = values.dense_part(grad)
            if grad is not None and (numbers is None or numbers.detach().any()):
                leaf_of(parameter).trained = True
                self._suspects.pop(key, None)
            elif self._gradient_norms().get(key) and not (suspect and suspect.firm):
                self._suspect(parameter, self._cleared(optimiser), decays=True)
            elif suspect is not None and suspect.finding.code == codes.NOT_APPLIED.number and not suspect.firm:
                del self._suspects[key]

    def _cleared(self, optimiser: Optimiser) -> Finding:
        run = self._run
        stack, backward = run.user.stack(), run.passes[-1].stack if run.passes else ()
        after = {site.code.co_filename: site.line for site in backward[::-1]}
        calls = [s for s in source.statements(run.user.files) if s.calls("zero_grad", "zero_")]
        clearing = next((s for s in calls if s.node.lineno > after.get(s.file, 1e9)), next(iter(calls), None))
        return codes.NOT_APPLIED(
            f"{SUBJECT}: the gradients are cleared between backward() and the step() of {optimiser.title}",
            clearing.at() if clearing else place(stack),
            related=places(None, place(backward, "this computes it"), place(stack, "this finds nothing")),
            help="Call zero_grad() before backward(), or after step().",
        )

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
            subject = f"{names} did not train in {count(run.step - 1 if final else run.step, 'step')}"
            told = replace(finding, message=finding.message.replace(SUBJECT, subject, 1))
            if not any(suspects[0] in group for _, suspects in self._told):
                self._told.append((told, group))
                run.ledger.add(told, group[0].since, counted=False)

    def run_ended(self) -> None:
        # After an error, missing gradients are a consequence.
        if not (self._run.ledger.has_error_in() or self._run.ledger.has("nonfinite")):
            self._tell(final=True)
