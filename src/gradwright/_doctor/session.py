"""One watch, from putting the probes into torch to taking them out again."""

import contextlib
import functools
import os
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._contract.observe import observing
from .._support import require_torch
from .._torch_private import autograd as private
from .diagnoses.checks import Checks
from .evidence.sites import UserCode
from .ledger import Ledger
from .panel import Panel
from .probes.patching import patched
from .run import Run
from .settings import Settings
from .steps import Steps
from .tracebacks import warnings_from_their_callers


class Session:
    def __init__(self, ledger: Ledger, user: UserCode, settings: Settings) -> None:
        require_torch("doctor")
        self._run = Run(ledger, user, settings.deep_from)
        self._checks = Checks(self._run) if settings.check else None
        self._panel = Panel(self._run)
        self._steps = Steps(self._run, self._panel)
        self._installed = contextlib.ExitStack()

    def start(self) -> None:
        run, enter = self._run, self._installed.enter_context
        self._steps.active = True
        with run.guarded():
            for probe in (
                run.stamps,
                run.writes,
                run.training,
                self._panel.growth,
                self._panel.compiled,
                self._panel.mode,
            ):
                enter(probe.installed())
            enter(observing(self._panel.functions, recorder=self._checks.recorder if self._checks else None))
            enter(warnings_from_their_callers())
            enter(patched(*private.ENGINE_CALL, self._steps.engine(getattr(*private.ENGINE_CALL))))
            enter(patched(torch.utils, "swap_tensors", self._swapper(torch.utils.swap_tensors)))
            enter(register_optimizer_step_pre_hook(self._steps.before_update))
            enter(register_optimizer_step_post_hook(self._steps.after_update))
            self._installed.callback(self._panel.lines.stop)
            run.ledger.watching = True
        _sessions.add(self)
        self._panel.mode.switch(True)

    def detach(self) -> None:
        """Takes every probe out of torch."""
        self._steps.active = False
        _sessions.discard(self)
        self._installed.close()

    def crashed(self, error: BaseException | None) -> None:
        if self._steps.active and isinstance(error, Exception):
            with self._run.guarded():
                self._panel.lines.stop()
                self._panel.explain(error)

    def finish(self) -> None:
        run = self._run
        if not self._steps.active:
            return
        with run.guarded():
            self.detach()
        for part in () if self._steps.crowded else self._panel.at_the_end:
            with run.guarded():
                part.run_ended()
        self._panel.forget_tensors()

    def check(self, passed: set[Hashable]) -> None:
        """After `finish`, since this runs the user's Functions again."""
        if self._checks is not None:
            self._checks.run(passed)

    def _swapper(self, real: Any) -> Any:
        @functools.wraps(real)
        def swap_tensors(*args: Any, **kwargs: Any) -> Any:
            # It refuses a tensor that has a weak reference.
            self._panel.forget_tensors()
            return real(*args, **kwargs)

        return swap_tensors


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def current_ledger() -> Ledger | None:
    return next((session._run.ledger for session in _sessions), None)


def _leave_child_alone() -> None:
    """A forked process, such as a DataLoader's worker, runs as it would without us."""
    for session in list(_sessions):
        session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
