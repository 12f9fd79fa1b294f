"""Reads the loss and the gradients once a step, and decides what a NaN or inf there means."""

import collections
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from .. import codes
from ..evidence import holders, values
from ..evidence.graph import Graph, leaves
from ..history import Sample, by_layer
from ..probes.stamps import stamp_of
from ..run import Backward, Run
from ..schedule import Depth
from ..training import Leaf, Optimiser
from . import origin as origins
from .compiled import CompiledCode
from .divergence import Growth
from .in_backward import Births, is_hazard
from .origin import Origin
from .post_mortem import origin_in
from .trails import Trails

# In a light step, the hazards that get a hook are among this many nodes nearest to the loss, and at most this many.
_NEAREST, _MOST_HOOKS = 200, 16
# From its default start, a GradScaler has come down to a scale of 1 after skipping 16 steps in a row.
_MOST_SKIPS = 24
_MOST_DIAGNOSES, _SHORT = 12, 100


class Sentinel:
    def __init__(self, run: Run, trails: Trails, compiled: CompiledCode) -> None:
        self._run, self._trails, self._growth, self._compiled = run, trails, Growth(run), compiled
        self._births: dict[Backward, Births] = {}
        self._hazards_near = False
        self._loss: dict[str, float] = {}
        # Born in a nested backward, or in the result of autograd.grad.
        self._inner: Origin | None = None
        # An error only if an optimizer applies it: the script may be scaling its loss, or searching along a line.
        self._pending: Finding | None = None
        self._in_line_search = self._in_closure = False
        self._loss_spoiled = self._weights_spoiled = False
        self._last_symptom = self._in_a_row = self._diagnoses = 0
        self._latest: Finding | None = None
        # GradScaler's scale at the latest symptom, and how many optimizers there were at the latest step.
        self._scale: float | None = None
        self._optimisers = 0
        # By the id of a leaf: the norm of a gradient that an optimizer has applied inside the running backward.
        self._applied: dict[int, float] = {}
        # By the id of a leaf: the norm of its gradient after the latest backward.
        self.gradient_norms: dict[int, float] = {}

    def _live(self) -> list[tuple[Leaf, torch.Tensor]]:
        pairs = ((leaf, leaf.reference()) for leaf in list(self._run.training.leaves.values()))
        return [(leaf, tensor) for leaf, tensor in pairs if tensor is not None and not leaf.written_off]

    def _look_for_new_model(self) -> None:
        """As in a search for the learning rate. What happened to the last model says nothing about this one."""
        training = self._run.training
        is_new, self._optimisers = 0 < self._optimisers < training.made, training.made
        newest = training.optimisers[-1:] if is_new else []
        if not newest or not all(map(values.is_finite, newest[0].parameters)):
            return
        if self._weights_spoiled or self._latest is not None:
            for leaf, tensor in self._live():
                leaf.written_off = not values.is_finite(tensor) and not leaf.has_infinities
            self._weights_spoiled, self._latest, self._pending, self._diagnoses = False, None, None, 0
        if not any(training.leaf(parameter).trained for parameter in newest[0].parameters):
            self._growth.new_model()

    def before(self, backward: Backward, is_step: bool) -> None:
        run = self._run
        if is_step:
            self._look_for_new_model()
            self._growth.begin()
            self._read_loss(backward)
        if self._weights_spoiled or self._loss_spoiled:
            return
        if run.schedule.depth >= Depth.FOLLOW and run.schedule.affords(on_graph=True):
            nodes = self._telling(backward.graph.operations)
            self._hazards_near |= run.deep and any(map(is_hazard, nodes[-_NEAREST:]))
        elif self._hazards_near or run.stamps.new_lines:
            nodes = [node for node in Graph(backward.nodes, _NEAREST).children if is_hazard(node)][:_MOST_HOOKS]
            self._hazards_near |= bool(nodes)
        else:
            return
        self._births[backward] = Births(run, self._trails, backward, nodes)

    def _telling(self, nodes: list[private.Node]) -> list[private.Node]:
        """In a long graph, the hazards and a few nodes of each line."""
        if len(nodes) <= _SHORT or self._run.schedule.forced or self._trails.live:
            return nodes
        seen: collections.Counter[tuple[int, type]] = collections.Counter()
        found = []
        for node in reversed(nodes):
            key = (id(stamp_of(node)), type(node))
            seen[key] += 1
            if seen[key] <= 2 or is_hazard(node):
                found.append(node)
        return found[::-1]

    def _read_loss(self, backward: Backward) -> None:
        parts = (values.dense_part(root) for root in backward.roots if root.numel() == 1)
        loss = next((part for part in parts if part is not None and part.numel() == 1), None)
        self._loss, self._loss_spoiled = {}, False
        if loss is None or loss.is_complex():
            return
        number, site = loss.detach().item(), next(iter(backward.record.stack), None)
        scaler = self._run.training.scaler and self._run.training.scaler()
        shown = number / scaler.get_scale() if scaler and self._run.ledger.history.wants(self._run.step) else number
        self._loss = {f"{os.path.basename(site.code.co_filename)}:{site.line}" if site else "loss": shown}
        self._growth.loss_seen(site, number) if scaler is None else None
        if not math.isfinite(number):
            self._loss_spoiled = True
            graph = backward.graph
            self._symptom("the loss", values.worst(loss), lambda: self._trace(loss, graph), graph, is_loss=True)

    def _trace(self, tensor: torch.Tensor, graph: Graph) -> Origin:
        known = self._trails.known(tensor)
        if known is not None and known.root.reason != "unknown":
            return known
        found = origin_in(self._run, self._trails, graph, tensor)
        return known if known is not None and found.reason == "unknown" else found

    def after(self, backward: Backward, results: Sequence[Any], is_step: bool) -> None:
        run, births = self._run, self._births.pop(backward, None)
        if not backward.record.accumulates:
            bad = [r for r in results if not values.is_finite(r)] if births and not self._loss_spoiled else []
            origin = births.origin(backward.graph, None) if births and bad else None
            for result in bad if origin else ():
                assert origin is not None
                self._inner = origin
                self._trails.mark(result, origin)
        elif backward.nested and births is not None:
            spoiled = [leaf for leaf in leaves(backward.graph.children) if not values.is_finite(leaf.grad)]
            self._inner = self._inner or (births.origin(backward.graph, spoiled) if spoiled else None)
        if is_step:
            self._read_gradients(backward, births)
            self._inner = self._inner if not backward.record.accumulates else None
            run.training.scaler = None

    def failed(self, backward: Backward, error: BaseException) -> None:
        """The script's own anomaly mode raises at the first NaN."""
        births = self._births.pop(backward, None)
        if "returned nan values" in str(error) and not self._loss_spoiled:
            origin = births.origin(backward.graph, None) if births else None
            self._symptom("a gradient", "NaN", lambda: origin or self._unknown(), backward.graph, is_loss=True)

    def _unknown(self) -> Origin:
        return Origin("NaN or inf", "unknown", "this line", self._run.user.stack(), self._run.step)

    def gradients_set(self) -> None:
        """For a step with no backward(), whose gradients the script has put in place itself."""
        self._look_for_new_model()
        self._growth.begin()
        self._read_gradients(None, None)
        self._inner = None

    def _read_gradients(self, backward: Backward | None, births: Births | None) -> None:
        run, live = self._run, self._live()
        graded = [(leaf, t, grad) for leaf, t in live if t.is_leaf and (grad := values.dense_part(t.grad)) is not None]
        norms, self.gradient_norms = values.norms([grad for _, _, grad in graded]), {}
        for (leaf, tensor, _), norm in zip(graded, norms, strict=True):
            self.gradient_norms[id(tensor)] = norm
            leaf.fed = leaf.fed or norm != 0
        applied, self._applied = self._applied, {}
        spoiled = [] if math.isfinite(sum(norms)) else [t for (_, t, g) in graded if not values.is_finite(g)]
        if run.ledger.history.wants(run.step) or ((spoiled or self._loss_spoiled) and self._latest is None):
            known = self.gradient_norms | applied
            sizes = [(leaf.layer, known[id(tensor)]) for leaf, tensor in live if id(tensor) in known]
            self._sample(live, by_layer([layer for layer, _ in sizes], [norm for _, norm in sizes]))
        # A gradient that nothing reads or clears, such as that of an input, is no trouble.
        owners = run.training.owners() if spoiled else {}
        spoiled = [t for t in spoiled if id(t) in owners] if owners else spoiled
        if not spoiled:
            self._pending = self._pending if self._in_line_search or self._loss_spoiled else None
        elif not self._loss_spoiled:
            self._gradients_spoiled(spoiled, backward, births)

    def _gradients_spoiled(self, spoiled: list[torch.Tensor], backward: Backward | None, births: Births | None) -> None:
        def trace() -> Origin:
            origin = births.origin(backward.graph, spoiled) if births and backward else None
            vague = origin is None or origin.reason == "unknown"
            return (self._inner if vague else None) or origin or self._unknown()

        name, grad = self._run.training.name_of(spoiled[0]), values.dense_part(spoiled[0].grad)
        assert grad is not None
        graph = backward.graph if backward else Graph([])
        self._symptom(f"the gradient of `{name}`", values.worst(grad), trace, graph, is_loss=False)

    def updating_in_backward(self, optimiser: Optimiser, backward: Backward) -> None:
        """An optimizer steps in a hook. Its gradients will be gone when the backward ends, so they are read now."""
        graded = [(p, grad) for p in optimiser.parameters if (grad := values.dense_part(p.grad)) is not None]
        norms = values.norms([grad for _, grad in graded])
        self._applied.update((id(p), norm) for (p, _), norm in zip(graded, norms, strict=True))
        spoiled = [p for (p, _), norm in zip(graded, norms, strict=True) if not math.isfinite(norm)]
        if spoiled and not self._loss_spoiled and self._last_symptom != self._run.step:
            self._gradients_spoiled(spoiled, backward, self._births.get(backward))

    def _sample(self, live: list[tuple[Leaf, torch.Tensor]], gradients: dict[str, float]) -> None:
        run = self._run
        parts = {id(t): part for leaf, t in live if leaf.layer and (part := values.dense_part(t)) is not None}
        weights = [(leaf.layer, tensor) for leaf, tensor in live if id(tensor) in parts]
        norms = values.norms(list(parts.values()))
        by_id = {id(tensor): norm for (_, tensor), norm in zip(weights, norms, strict=True) if math.isfinite(norm)}
        for optimiser in run.training.optimisers:
            norm = math.hypot(*(by_id.get(id(parameter), 0.0) for parameter in optimiser.parameters))
            optimiser.peak_norm = norm if norm else optimiser.peak_norm
        if len(by_id) < len(weights) and not self._loss_spoiled:
            self._check_weights()
        gradients.pop("", None)
        layers = by_layer([layer for layer, _ in weights], norms)
        run.ledger.history.add(Sample(run.step, self._loss, gradients, layers, run.stamps.nodes_alive()))

    def _spoiled_weight(self) -> torch.Tensor | None:
        owners = self._run.training.owners()
        for leaf, tensor in self._live():
            is_weight = isinstance(tensor, torch.nn.Parameter) or id(tensor) in owners or leaf.fed
            if (
                is_weight
                and not values.is_finite(tensor)
                and (not leaf.has_infinities or values.worst(tensor) == "NaN")
            ):
                return tensor
        return None

    def _check_weights(self) -> None:
        """A weight that the loss doesn't read, such as an unused row of an embedding, is spoiled in silence."""
        run = self._run
        weight = None if self._weights_spoiled or self._latest else self._spoiled_weight()
        if weight is not None and run.step > 1:
            self._weights_spoiled = True
            symptom = f"`{run.training.name_of(weight)}` is {values.worst(weight)} by step {run.step - 1}"
            finding = self._pending or self._growth.diagnose(None, symptom) or self._growth.bad_update(weight)
            self._report(finding, run.step - 1)

    def _symptom(self, reaches: str, what: str, trace: Callable[[], Origin], graph: Graph, *, is_loss: bool) -> None:
        run, latest = self._run, self._latest
        if self._weights_spoiled:
            return
        scaler = run.training.scaler and run.training.scaler()
        scale, old_scale = scaler.get_scale() if scaler else None, self._scale
        # While gradients accumulate, one overflow stays in them until the scaler skips that update.
        is_new, self._scale = is_loss or scale is None or scale != old_scale, scale
        self._in_a_row = self._in_a_row + is_new if self._last_symptom >= run.step - 1 else 1
        self._last_symptom, weight = run.step, self._spoiled_weight()
        # Once the weights are spoiled, all that follows is a consequence.
        self._weights_spoiled = weight is not None
        if latest is not None and latest.severity == "error":
            known = latest.code != codes.UNTRACED.number
            if weight is not None or (known and self._in_a_row > 1) or self._diagnoses >= _MOST_DIAGNOSES:
                run.report(latest if weight is None else None)
                return
        origin = trace()
        if origin.root.reason == "unknown" and self._inner is not None:
            origin = self._inner
        reason = origin.root.reason
        diverged = self._growth.diagnose(origin, f"{reaches} is {what} in step {run.step}")
        compiled = self._compiled.finding(origin.root, graph, reaches) if reason == "unknown" else None
        finding = diverged or compiled or origins.finding(origin, reaches, run.step, run.rerun(run.step))
        if weight is not None:
            vague = diverged is None and reason == "unknown"
            self._report(self._pending or (self._growth.bad_update(weight) if vague else finding))
            return
        self._pending = finding
        scaled = run.training.scaler is not None
        may_be_scale = not is_loss and reason in ("overflow", "unknown") and self._in_a_row < _MOST_SKIPS
        if reason == "unknown" and not scaled:
            run.schedule.request_deep()
        # After a closure the update follows at once, with no hook in between.
        if self._in_line_search or (may_be_scale and (scaled or (diverged is None and not self._in_closure))):
            return
        if scaled:
            finding = replace(finding, severity="warning", message=f"{finding.message}. GradScaler skips that step")
        self._report(finding)

    def _report(self, finding: Finding, step: int | None = None) -> None:
        latest, ledger = self._latest, self._run.ledger
        self._latest, self._diagnoses = finding, self._diagnoses + 1
        self._pending = None if finding.severity == "error" else self._pending
        if finding.code == codes.DIVERGENCE.number:
            ledger.absorb(codes.NOT_CLEARED.number, finding.cause)
        self._run.report(finding, step)
        if latest is not None and latest.code == codes.UNTRACED.number != finding.code:
            ledger.withdraw(latest, "its cause has been found")

    def updating(self, optimiser: Optimiser, has_closure: bool) -> None:
        """Just before an optimizer's step. The script may have changed the gradients since the backward."""
        run = self._run
        self._in_closure, self._in_line_search = has_closure, has_closure and optimiser.kind == "LBFGS"
        # A fused optimizer is called even for a step that GradScaler skips.
        skips_itself = getattr(optimiser.reference(), "found_inf", None) is not None
        worth_a_look = self._pending or self._trails.latest or run.ledger.stops
        if has_closure or skips_itself or self._weights_spoiled or not worth_a_look:
            return
        grads = [(p, grad) for p in optimiser.parameters if (grad := values.dense_part(p.grad)) is not None]
        bad = next(((p, grad) for p, grad in grads if not values.is_finite(grad)), None)
        if bad is None or (self._latest is not None and self._latest.severity == "error"):
            return
        step, stack = run.step if private.in_backward() else max(run.step - 1, 1), run.user.stack()
        origin = self._trails.known(bad[1]) or Origin(values.worst(bad[1]), "unknown", "this step()", stack, step)
        reaches = f"the gradient of `{run.training.name_of(bad[0])}`"
        self._report(self._pending or origins.finding(origin, reaches, step, run.rerun(step)), step)

    def updated(self, optimiser: Optimiser) -> None:
        self._in_closure = False
        if self._in_line_search and self._pending and not all(map(values.is_finite, optimiser.parameters)):
            self._report(self._pending)
        if self._in_line_search:
            self._pending, self._in_line_search = None, False

    def crashed(self, frames: Iterable[FrameType], error: str) -> None:
        """For an exception that a NaN may have caused, such as a distribution's check of its parameters."""
        found = holders.search(self._run.user, holders.locals_of(frames))
        bad = [t for _, t in holders.tensors(found) if not values.is_finite(t) and values.worst(t) != "-inf"]
        if bad and self._latest is None:
            node = private.node_of(bad[0])
            graph = Graph([] if node is None else [node])
            self._symptom(
                f"a check that raises {error}",
                values.worst(bad[0]),
                lambda: self._trace(bad[0], graph),
                graph,
                is_loss=True,
            )

    def run_ended(self) -> None:
        run = self._run
        if self._latest is None and self._pending is not None and not run.training.made:
            # With no optimizer, the gradient itself is what the script is after.
            self._report(self._pending, self._last_symptom)
        self._check_weights()
        if self._latest is None:
            run.report(self._growth.still_finite(), run.step - 1)
