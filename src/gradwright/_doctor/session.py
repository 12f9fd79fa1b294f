"""Joins the probes to the diagnoses, for one run."""

import contextlib
import os
import re
import weakref
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._contract.observe import observing
from .._torch_private import autograd as private
from .._torch_private.functions import never_compile, next_node_number
from .diagnoses import inplace, stale_graph
from .diagnoses.cuts import Cuts
from .diagnoses.exceptions import Crash
from .diagnoses.flat import FlatNodes
from .diagnoses.functions import Functions
from .diagnoses.growth import MemoryGrowth
from .diagnoses.held_graphs import HeldGraphs
from .diagnoses.silent_writes import SilentWrites
from .diagnoses.stale_graph import StaleGraphs
from .diagnoses.untrained import Untrained
from .evidence.graph import leaves
from .evidence.sites import UserCode
from .follower import Follower
from .ledger import Ledger
from .nonfinite.sentinel import Sentinel
from .nonfinite.trails import Trails
from .probes.lines import LineWatch
from .probes.patching import patched
from .run import Backward, Pass, Run
from .schedule import Depth
from .tracebacks import drop_own_frame, warnings_from_their_callers
from .training import Optimiser

_ABOUT_NAN = re.compile(
    r"\b(nan|inf|infinite|finite|invalid values|between 0 and 1|failed to converge)\b", re.IGNORECASE
)


# A script may make an optimizer in each step, or for each parameter.
_MOST_NAMED = 16


class Session:
    def __init__(self, ledger: Ledger, user: UserCode, deep_from: int | None) -> None:
        run = self._run = Run(ledger, user, deep_from)
        self._lines, self._trails = LineWatch(user, run.writes, run.guarded), Trails(run)
        self._silent = SilentWrites(run, self._lines)
        self._cuts = Cuts(run, self._silent.node_made)
        follower = Follower(run, self._trails, self._cuts, self._silent, self._lines)
        self._mode = follower.mode
        self._sentinel, self._stale = Sentinel(run, self._trails), StaleGraphs(run)
        self._held, self._growth = HeldGraphs(run), MemoryGrowth(run)
        self._functions = Functions(run, self._silent.function_ran)
        self._untrained = Untrained(run, self._cuts, lambda: self._sentinel.gradient_norms, self._functions.bypassed)
        run.stamps.on_forward, run.stamps.on_many = self._stale.forward_begins, self._held.many_nodes
        run.stamps.on_line, run.writes.on_new = self._functions.line_made_node, self._silent.first_write
        run.writes.on_any = self._mode.settle
        run.training.on_birth = self._untrained.layer_made
        self._per_step = (self._untrained, self._growth, self._silent, self._cuts, self._trails, follower)
        self._installed = contextlib.ExitStack()
        self._active = self._failed_inside = False
        self._outer: Backward | None = None
        self._flats: FlatNodes | None = None
        # Whether the script calls backward() at all. If not, autograd.grad and the optimizer mark the steps.
        self._uses_backward = False
        self._step_at_update = 1

    def start(self) -> None:
        run, enter = self._run, self._installed.enter_context
        self._active = True
        with run.guarded():
            for probe in (run.stamps, run.writes, run.training, self._growth, self._mode):
                enter(probe.installed())
            enter(observing(self._functions))
            enter(warnings_from_their_callers())
            enter(patched(*private.ENGINE_CALL, self._engine(getattr(*private.ENGINE_CALL))))
            enter(register_optimizer_step_pre_hook(self._before_update))
            enter(register_optimizer_step_post_hook(self._after_update))
            self._installed.callback(self._lines.stop)
        _sessions.add(self)
        self._mode.switch(True)

    def detach(self) -> None:
        """Takes every probe out of torch."""
        self._active = False
        _sessions.discard(self)
        self._installed.close()

    def crashed(self, error: BaseException | None) -> None:
        if self._active and isinstance(error, Exception):
            with self._run.guarded():
                self._lines.stop()
                self._explain(error)

    def finish(self) -> None:
        run = self._run
        if not self._active:
            return
        with run.guarded():
            self.detach()
        for ended in (self._sentinel.run_ended, self._held.run_ended, self._untrained.run_ended):
            with run.guarded():
                ended()

    def _explain(self, error: BaseException | None) -> None:
        """A library may have raised its own exception from the one that matters."""
        for _ in range(4):
            if error is None:
                return
            crash = Crash(self._run, self._cuts, error)
            finding = crash.diagnose()
            if not self._run.ledger.has_error_in(self._run.step):
                self._run.report(finding)
            if finding is None and (_ABOUT_NAN.search(str(error)) or isinstance(error, AssertionError)):
                self._sentinel.crashed(crash.frames, type(error).__name__)
            error = None if finding else error.__cause__

    def _engine(self, real: Any) -> Any:
        run = self._run

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            backward = None
            if self._active and not private.is_recording():
                with run.guarded():
                    backward = self._begin(args, kwargs)
                    if backward is not None:
                        self._before(backward)
            self._stop_if_due(backward)
            run.stamps.in_backward += 1
            try:
                results = real(*args, **kwargs)
            except BaseException as error:
                with run.guarded():
                    self._failed(backward, error)
                drop_own_frame(error)
                raise
            finally:
                run.stamps.in_backward -= 1
                for handle in backward.handles if backward else ():
                    handle.remove()
                self._outer = None if backward is self._outer else self._outer
            if backward is not None:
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
        backward = Backward(record, [root for root in roots if isinstance(root, torch.Tensor)], nested)
        if not nested:
            self._outer, run.writes.paused = backward, False
            self._uses_backward |= accumulates
            run.gradients_were_off = not torch.is_grad_enabled()
        return backward

    def _is_step(self, backward: Backward) -> bool:
        record = backward.record
        alone = not (self._uses_backward or record.retains or self._run.training.optimisers)
        return not backward.nested and (record.accumulates or alone)

    def _before(self, backward: Backward) -> None:
        run, is_step = self._run, self._is_step(backward)
        if not backward.nested:
            self._lines.stop()
        deep = run.deep and run.schedule.affords(on_graph=True)
        # New lines may bring new parameters, as may a loop that makes new leaves in each update.
        if deep or (is_step and (run.stamps.new_lines or not run.training.leaves)):
            is_new = run.training.add_leaves(leaves(backward.graph.children))
            if is_step and (run.step == 1 or (run.stamps.new_lines and (deep or is_new))):
                found = run.look()
                run.training.learn_names(found)
                self._held.backward_begins(backward, found)
        if deep and backward.nested:
            self._untrained.nested_backward(backward)
        elif deep:
            self._cuts.backward_begins(backward)
            self._functions.backward_begins(backward)
            self._stale.remember(backward)
            self._flats = FlatNodes(run, backward) if is_step else self._flats
        self._silent.arm(backward)
        self._sentinel.before(backward, is_step)

    def _failed(self, backward: Backward | None, error: BaseException) -> None:
        run, text = self._run, str(error)
        stamp = run.stamps.take_failure(error)
        self._flats = None
        if backward is None:
            return
        self._sentinel.failed(backward, error)
        if stamp is not None and self._failed_inside:
            # The node of a reentrant checkpoint only passes the error on.
            self._failed_inside = backward.nested
            return
        finding = None
        if stale_graph.MESSAGE in text:
            finding = self._stale.freed(backward, stamp)
        elif inplace.MESSAGE in text and (failed := inplace.failed_node(backward, stamp)):
            finding = self._stale.outdated(backward, failed[0]) or inplace.overwritten(run, backward, *failed, text)
        if finding is not None:
            self._failed_inside = backward.nested
            run.report(finding)

    def _after(self, backward: Backward, results: Any) -> None:
        run, is_step = self._run, self._is_step(backward)
        if not backward.nested:
            run.passes.append(backward.record)
        with run.guarded():
            self._sentinel.after(backward, results or (), is_step)
        if is_step:
            flats, self._flats = self._flats, None
            with run.guarded():
                if flats is not None:
                    self._untrained.survey(backward, flats)
            with run.guarded():
                self._next_step(backward)

    def _next_step(self, backward: Backward | None) -> None:
        run = self._run
        with run.guarded():
            self._held.step_ended(backward)
        for part in self._per_step:
            try:
                part.step_ended()
            except Exception as error:
                run.ledger.fault(error)
        run.ledger.reached(run.step)
        run.step += 1
        run.schedule.next_step(run.step, new_lines=run.stamps.new_lines)
        run.stamps.next_step(run.step, whole_stacks=run.deep)
        if run.deep:
            self._functions.deep_step_begins()
        self._mode.switch(run.schedule.depth >= Depth.FOLLOW)

    def _before_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not self._active:
            return
        run = self._run
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        with run.guarded():
            optimiser = run.training.optimiser(optimizer)
            if not has_closure:
                self._updating(optimiser)
            self._sentinel.updating(optimiser, has_closure)
        run.ledger.stop_if_due()
        if not has_closure:
            run.writes.paused = True
            self._mode.switch(False)

    def _updating(self, optimiser: Optimiser) -> None:
        run = self._run
        if run.step == self._step_at_update and not self._uses_backward:
            # The gradients came from autograd.grad or torch.func.
            if run.step == 1:
                run.training.learn_names(run.look())
            self._sentinel.gradients_set()
            self._next_step(None)
        self._step_at_update = run.step
        run.training.updating(optimiser, run.step - 1)
        self._untrained.updating(optimiser)
        if optimiser.updates == 1 and not optimiser.name and optimiser.number <= _MOST_NAMED:
            run.training.learn_names(run.look())

    def _after_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            return
        run = self._run
        with run.guarded():
            optimiser = run.training.optimiser(optimizer)
            if any(map(callable, (*args[1:], *kwargs.values()))):
                self._updating(optimiser)
            self._sentinel.updated(optimiser)
        run.writes.paused = False
        self._mode.switch(run.schedule.depth >= Depth.FOLLOW)


for _hook in (Session._before_update, Session._after_update):
    never_compile(_hook.__code__, nor_callees=True)

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def current_ledger() -> Ledger | None:
    return next((session._run.ledger for session in _sessions), None)


def _leave_child_alone() -> None:
    """A forked process, such as a DataLoader's worker, runs as it would without us."""
    for session in list(_sessions):
        session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
