"""Reads the loss and the gradients once a step, and decides what a NaN or inf there means."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..evidence import holders, values
from ..evidence.graph import Graph, leaves
from ..history import Sample, by_layer
from ..run import Backward, Run
from ..schedule import Depth
from ..training import Leaf, Optimiser
from . import origin as origins
from .divergence import Growth
from .in_backward import Births, is_hazard
from .origin import Origin
from .post_mortem import origin_in
from .trails import Trails

# In a light step, the hazards that get a hook are among this many nodes nearest to the loss, and at most this many.
_NEAREST, _MOST_HOOKS = 200, 16
# From its default start, a GradScaler has come down to a scale of 1 after skipping 16 steps in a row.
_MOST_SKIPS = 24
_MOST_DIAGNOSES = 12


class Sentinel:
    def __init__(self, run: Run, trails: Trails) -> None:
        self._run, self._trails, self._growth = run, trails, Growth(run)
        self._births: dict[Backward, Births] = {}
        self._hazards_near = False
        self._loss: dict[str, float] = {}
        # Born in a nested backward, or in the result of autograd.grad.
        self._inner: Origin | None = None
        # An error only if an optimizer applies it: the script may be scaling its loss, or searching along a line.
        self._pending: Finding | None = None
        self._in_line_search = False
        self._loss_spoiled = self._weights_spoiled = False
        self._skips = self._diagnoses = 0
        self._latest: Finding | None = None
        # By the id of a leaf: the norm of its gradient after the latest backward.
        self.gradient_norms: dict[int, float] = {}

    def _live(self) -> list[tuple[Leaf, torch.Tensor]]:
        pairs = ((leaf, leaf.reference()) for leaf in list(self._run.training.leaves.values()))
        return [(leaf, tensor) for leaf, tensor in pairs if tensor is not None]

    def before(self, backward: Backward, is_step: bool) -> None:
        run = self._run
        if is_step:
            self._growth.begin() if run.deep else None
            self._read_loss(backward)
        if self._weights_spoiled or self._loss_spoiled:
            return
        if run.schedule.depth >= Depth.FOLLOW and run.schedule.affords(on_graph=True):
            nodes = backward.graph.operations
            self._hazards_near |= run.deep and any(map(is_hazard, nodes[-_NEAREST:]))
        elif self._hazards_near or run.stamps.new_lines:
            nodes = [node for node in Graph(backward.nodes, _NEAREST).children if is_hazard(node)][:_MOST_HOOKS]
            self._hazards_near |= bool(nodes)
        else:
            return
        self._births[backward] = Births(run, self._trails, backward, nodes)

    def _read_loss(self, backward: Backward) -> None:
        loss = next((root for root in backward.roots if root.numel() == 1 and values.is_float(root)), None)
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
            self._symptom("the loss", values.worst(loss), lambda: self._trace(loss, backward.graph), is_loss=True)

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
            self._symptom("a gradient", "NaN", lambda: origin or self._unknown(), is_loss=True)

    def _unknown(self) -> Origin:
        return Origin("NaN or inf", "unknown", "this line", self._run.user.stack(), self._run.step)

    def gradients_set(self) -> None:
        """For a step with no backward(), whose gradients the script has put in place itself."""
        self._growth.begin() if self._run.deep else None
        self._read_gradients(None, None)
        self._inner = None

    def _read_gradients(self, backward: Backward | None, births: Births | None) -> None:
        run, live = self._run, self._live()
        pairs = [(leaf, tensor, values.dense_part(tensor.grad)) for leaf, tensor in live if tensor.is_leaf]
        graded = [(leaf, tensor, grad) for leaf, tensor, grad in pairs if grad is not None]
        norms = values.norms([grad for _, _, grad in graded])
        self.gradient_norms = {id(tensor): norm for (_, tensor, _), norm in zip(graded, norms, strict=True)}
        spoiled = [] if math.isfinite(sum(norms)) else [t for (_, t, g) in graded if not values.is_finite(g)]
        if run.ledger.history.wants(run.step) or ((spoiled or self._loss_spoiled) and self._latest is None):
            self._sample(live, by_layer([leaf.layer for leaf, _, _ in graded], norms))
        # A gradient that nothing reads or clears, such as that of an input, is no trouble.
        owners = run.training.owners() if spoiled else {}
        spoiled = [t for t in spoiled if id(t) in owners] if owners else spoiled
        if not spoiled:
            self._pending, self._skips = self._pending if self._in_line_search else None, 0
        elif not self._loss_spoiled:

            def trace() -> Origin:
                origin = births.origin(backward.graph, spoiled) if births and backward else None
                vague = origin is None or origin.reason == "unknown"
                return (self._inner if vague else None) or origin or self._unknown()

            name = run.training.name_of(spoiled[0])
            grad = values.dense_part(spoiled[0].grad)
            assert grad is not None
            self._symptom(f"the gradient of `{name}`", values.worst(grad), trace, is_loss=False)

    def _sample(self, live: list[tuple[Leaf, torch.Tensor]], gradients: dict[str, float]) -> None:
        run = self._run
        weights = [(leaf.layer, tensor) for leaf, tensor in live if leaf.layer and values.is_float(tensor)]
        norms = values.norms([tensor for _, tensor in weights])
        by_id = {id(tensor): norm for (_, tensor), norm in zip(weights, norms, strict=True) if math.isfinite(norm)}
        for optimiser in run.training.optimisers:
            norm = math.hypot(*(by_id.get(id(parameter), 0.0) for parameter in optimiser.parameters))
            optimiser.peak_norm = norm if norm else optimiser.peak_norm
        gradients.pop("", None)
        layers = by_layer([layer for layer, _ in weights], norms)
        run.ledger.history.add(Sample(run.step, self._loss, gradients, layers, run.stamps.nodes_alive()))

    def _symptom(self, reaches: str, what: str, trace: Callable[[], Origin], *, is_loss: bool) -> None:
        """Once the weights are spoiled, all that follows is a consequence."""
        run = self._run
        weight = next(
            (tensor for _, tensor in self._live() if tensor.requires_grad and not values.is_finite(tensor)), None
        )
        owned = weight is not None and (isinstance(weight, torch.nn.Parameter) or id(weight) in run.training.owners())
        scaled = run.training.scaler is not None
        self._skips += 1
        if self._weights_spoiled or (owned and self._latest is not None and self._pending is None):
            self._weights_spoiled = True
            return
        if self._diagnoses >= _MOST_DIAGNOSES and self._latest is not None and not scaled:
            run.report(self._latest)
            return
        origin = trace()
        if origin.root.reason == "unknown" and self._inner is not None:
            origin = self._inner
        reason = origin.root.reason
        finding = self._growth.diagnose(origin, f"{reaches} is {what} in step {run.step}")
        if finding is None and owned and weight is not None and reason == "unknown":
            finding = self._pending or self._growth.bad_update(weight)
        finding = finding or origins.finding(origin, reaches, run.step)
        if owned:
            self._weights_spoiled = True
        elif scaled and self._skips < _MOST_SKIPS and (reason in ("overflow", "unknown") and not is_loss):
            self._pending = finding
            return
        elif scaled:
            finding = replace(finding, severity="warning", message=f"{finding.message}. GradScaler skips that step")
        elif self._in_line_search or (not is_loss and origin.root.dtype == "float16" and reason == "overflow"):
            self._pending = finding
            return
        self._report(finding)
        self._pending = finding if scaled else None
        if reason == "unknown":
            run.schedule.request_deep()

    def _report(self, finding: Finding) -> None:
        self._latest, self._diagnoses = finding, self._diagnoses + 1
        self._run.report(finding)

    def updating(self, optimiser: Optimiser, has_closure: bool) -> None:
        """Just before an optimizer's step. The script may have changed the gradients since the backward."""
        run = self._run
        self._in_line_search = has_closure and optimiser.kind == "LBFGS"
        # A fused optimizer is called even for a step that GradScaler skips.
        skips_itself = getattr(optimiser.reference(), "found_inf", None) is not None
        worth_a_look = self._pending or self._trails.latest or run.ledger.stops
        if has_closure or skips_itself or self._weights_spoiled or not worth_a_look:
            return
        grads = [(p, grad) for p in optimiser.parameters if (grad := values.dense_part(p.grad)) is not None]
        bad = next(((p, grad) for p, grad in grads if not values.is_finite(grad)), None)
        if bad is None or (self._latest is not None and self._latest.severity == "error"):
            return
        step, stack = max(run.step - 1, 1), run.user.stack()
        origin = self._trails.known(bad[1]) or Origin(values.worst(bad[1]), "unknown", "this step()", stack, step)
        reaches = f"the gradient of `{run.training.name_of(bad[0])}`"
        self._latest = replace(self._pending or origins.finding(origin, reaches, step), severity="error")
        self._pending = None
        run.report(self._latest, step)

    def updated(self, optimiser: Optimiser) -> None:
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
                f"a check that raises {error}", values.worst(bad[0]), lambda: self._trace(bad[0], graph), is_loss=True
            )

    def run_ended(self) -> None:
        if self._latest is not None:
            return
        run = self._run
        owners = run.training.owners()
        weight = next((t for _, t in self._live() if id(t) in owners and not values.is_finite(t)), None)
        if weight is not None and run.step > 1:
            symptom = f"`{run.training.name_of(weight)}` is {values.worst(weight)} at the end"
            finding = self._pending or self._growth.diagnose(None, symptom) or self._growth.bad_update(weight)
            run.report(finding, run.step - 1)
        else:
            run.report(self._growth.still_finite(), run.step - 1)
