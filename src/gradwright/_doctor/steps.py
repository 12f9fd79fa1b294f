"""What is done around each backward and each update. These mark the steps."""

import sys
import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._findings.errors import drop_own_frame
from .._torch_private import autograd as private
from .._torch_private.functions import never_compile, next_node_number
from . import codes
from .diagnoses import inplace, stale_graph
from .evidence.graph import leaves
from .evidence.values import tensors_among
from .panel import Panel
from .run import Backward, Pass, Run
from .schedule import Depth
from .training import Optimiser
from .untrained.flat import FlatNodes

# A script may make an optimizer in each step, or for each parameter.
_MOST_NAMED = 16


class Steps:
    def __init__(self, run: Run, panel: Panel) -> None:
        self._run, self._panel = run, panel
        self.active = self._failed_inside = False
        self._lock, self.crowded = threading.RLock(), False
        self._trainer: threading.Thread | None = None
        self._outer: Backward | None = None
        self._flats: FlatNodes | None = None
        # Whether the script calls backward() at all. If not, autograd.grad and the optimizer mark the steps.
        self._uses_backward = False
        self._step_at_update = 1

    def engine(self, real: Any) -> Any:
        run = self._run

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            backward = None
            if self.active and not private.is_recording():
                with self._lock, run.guarded():
                    backward = self._begin(args, kwargs)
                    if backward is not None and self._is_alone(backward):
                        self._before(backward)
            self._stop_if_due(backward)
            run.stamps.in_backward += 1
            try:
                results = real(*args, **kwargs)
            except BaseException as error:
                with run.guarded():
                    self._failed(backward, error)
                    run.ledger.backward_raised(run.step)
                drop_own_frame(error)
                raise
            finally:
                run.stamps.in_backward -= 1
                for handle in backward.handles if backward else ():
                    handle.remove()
                self._outer = None if backward is self._outer else self._outer
            if backward is not None:
                with self._lock:
                    self._after(backward, results)
                self._stop_if_due(backward)
            return results

        never_compile(run_backward.__code__, nor_callees=True)
        return run_backward

    def _stop_if_due(self, backward: Backward | None) -> None:
        if backward is not None and not backward.nested:
            self._run.ledger.stop_if_due()

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Backward | None:
        run, nested = self._run, private.in_backward()
        if (self._outer is None) if nested else run.in_other_tool():
            return None
        roots, _, retains, creates_graph = args[:4]
        accumulates = bool(kwargs.get("accumulate_grad"))
        sequence = next_node_number()
        record = Pass(
            run.user.stack(), run.step, accumulates, retains, creates_graph, sequence, run.training.last_update
        )
        inputs = [] if accumulates else list(tensors_among(args[4:5]))
        record.by = frozenset(
            private.sequence_number(node) for node in map(private.node_of, inputs) if node is not None
        )
        backward = Backward(record, [root for root in roots if isinstance(root, torch.Tensor)], nested, inputs)
        if not nested:
            self._outer, run.writes.paused, run.retaining = backward, False, retains
            self._uses_backward |= accumulates
            run.gradients_were_off = not torch.is_grad_enabled()
        return backward

    def _is_alone(self, backward: Backward) -> bool:
        """Reading a gradient while another thread clears it can crash the process."""
        thread = threading.current_thread()
        if not (self.crowded or private.in_backward()) and thread is not self._trainer:
            self.crowded = self._trainer is not None and self._trainer.is_alive()
            self._trainer = thread
            if self.crowded:
                message = "several threads run backward, so from here on only PyTorch's own errors are diagnosed"
                self._run.report(codes.THREADS(message, backward.record.at(), help="Watch one at a time."))
                self._run.schedule.depth, self._run.stamps.whole_stacks = Depth.LIGHT, False
                self._run.stamps.countdown[0] = sys.maxsize
        if self.crowded:
            self._panel.mode.switch(False)
        return not self.crowded

    def _is_step(self, backward: Backward) -> bool:
        record = backward.record
        alone = not (self._uses_backward or record.retains or self._run.training.optimisers)
        return not backward.nested and (record.accumulates or alone)

    def _before(self, backward: Backward) -> None:
        run, is_step = self._run, self._is_step(backward)
        if not backward.nested:
            self._panel.lines.stop()
        deep = run.deep and run.schedule.affords(on_graph=True)
        # New lines may bring new parameters, as may a loop that makes new leaves in each update.
        if deep or (is_step and (run.stamps.new_lines or not run.training.leaves)):
            is_new = run.training.add_leaves(leaves(backward.graph.children))
            if is_step and (run.step == 1 or (deep and is_new) or (run.stamps.new_lines and (deep or is_new))):
                found = run.look()
                run.training.learn_names(found)
                self._panel.held.backward_begins(backward, found)
        if deep and backward.nested:
            self._panel.untrained.nested_backward(backward)
            self._panel.stale.nested_backward(backward, self._outer)
        elif deep:
            for leaf in filter(None, (run.training.leaves.get(id(tensor)) for tensor in backward.inputs)):
                leaf.is_input = True
            self._panel.cuts.backward_begins(backward)
            self._panel.terms.backward_begins(backward)
            self._panel.functions.backward_begins(backward)
            self._panel.stale.remember(backward)
            self._flats = FlatNodes(run, backward, self._panel.untrained.is_waiting) if is_step else self._flats
        if is_step and backward.record.accumulates:
            self._panel.updates.backward_begins()
            self._panel.by_hand.backward_begins(backward)
        self._panel.silent.arm(backward)
        self._panel.sentinel.before(backward, is_step)

    def _failed(self, backward: Backward | None, error: BaseException) -> None:
        run, text = self._run, str(error)
        stamp = run.stamps.take_failure(error)
        self._flats = None
        if backward is None:
            return
        self._panel.sentinel.failed(backward, error)
        if stamp is not None and self._failed_inside:
            # The node of a reentrant checkpoint only passes the error on.
            self._failed_inside = backward.nested
            return
        finding = None
        if stale_graph.MESSAGE in text:
            finding = self._panel.stale.freed(backward, stamp)
        elif inplace.MESSAGE in text and (failed := inplace.failed_node(backward, stamp)):
            finding = self._panel.stale.outdated(backward, failed[0]) or inplace.overwritten(
                run, backward, *failed, text
            )
        if finding is not None:
            self._failed_inside = backward.nested
            run.report(finding)

    def _after(self, backward: Backward, results: Any) -> None:
        run, is_step = self._run, self._is_step(backward)
        if not backward.nested:
            run.passes.append(backward.record)
        if self.crowded:
            return
        with run.guarded():
            self._panel.sentinel.after(backward, results or (), is_step)
            if run.deep and not (backward.record.accumulates or backward.record.creates_graph):
                self._panel.cuts.gradients_computed(backward, results)
            if is_step and backward.record.accumulates:
                self._panel.updates.backward_ended(backward)
                self._panel.by_hand.backward_ended()
                self._panel.outdated.backward_ended(backward)
        if is_step:
            flats, self._flats = self._flats, None
            with run.guarded():
                if flats is not None:
                    self._panel.untrained.survey(backward, flats)
            with run.guarded():
                self._next_step(backward)

    def _next_step(self, backward: Backward | None) -> None:
        run = self._run
        with run.guarded():
            self._panel.held.step_ended(backward)
        for part in self._panel.per_step:
            try:
                part.step_ended()
            except Exception as error:
                run.ledger.fault(error)
        run.ledger.reached(run.step)
        run.step += 1
        run.schedule.next_step(run.step, new_lines=run.stamps.new_lines)
        run.stamps.next_step(run.step, whole_stacks=run.deep)
        if run.deep:
            self._panel.functions.deep_step_begins()
        self._panel.mode.switch(run.schedule.depth >= Depth.FOLLOW)

    def before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not self.active or self.crowded:
            return
        run = self._run
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        with self._lock, run.guarded():
            optimiser = run.training.optimiser(optimizer)
            if self._outer is not None and private.in_backward():
                self._panel.sentinel.updating_in_backward(optimiser, self._outer)
            if not has_closure:
                self._updating(optimiser)
            self._panel.sentinel.updating(optimiser, has_closure)
        run.ledger.stop_if_due()
        if not has_closure:
            run.writes.paused = True
            self._panel.mode.switch(False)

    def _updating(self, optimiser: Optimiser) -> None:
        run = self._run
        if run.step == self._step_at_update and not self._uses_backward:
            # The gradients came from autograd.grad or torch.func.
            if run.step == 1:
                run.training.learn_names(run.look())
            self._panel.sentinel.gradients_set()
            self._next_step(None)
        self._step_at_update = run.step
        run.training.updating(optimiser, run.step - 1)
        self._panel.untrained.updating(optimiser)
        self._panel.updates.updating(optimiser)
        self._panel.outdated.updating(optimiser)
        if optimiser.updates == 1 and not optimiser.name and optimiser.number <= _MOST_NAMED:
            run.training.learn_names(run.look())

    def after_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or self.crowded:
            return
        run = self._run
        with self._lock, run.guarded():
            optimiser = run.training.optimiser(optimizer)
            if has_closure := any(map(callable, (*args[1:], *kwargs.values()))):
                self._updating(optimiser)
            self._panel.updates.updated(optimiser, has_closure)
            self._panel.sentinel.updated(optimiser)
        run.writes.paused = False
        self._panel.mode.switch(run.schedule.depth >= Depth.FOLLOW)


for _hook in (Steps.before_update, Steps.after_update):
    never_compile(_hook.__code__, nor_callees=True)
