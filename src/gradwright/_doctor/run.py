"""What is known of the run so far. The probes fill it in, and the diagnoses read it."""

import collections
import functools
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType, TracebackType
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._findings.sources import PACKAGE_FOLDER
from .._torch_private import autograd as private
from .evidence import holders
from .evidence.graph import Graph
from .evidence.holders import Holder
from .evidence.sites import Stack, UserCode, all_frames, place
from .ledger import Ledger
from .probes.stamps import Stamps
from .probes.writes import WriteLog
from .schedule import Depth, Schedule
from .training import Training

_GRADCHECK = os.path.join("autograd", "gradcheck.py")
_OTHER_TOOLS = tuple(PACKAGE_FOLDER + folder + os.sep for folder in ("_check", "_capture", "_ship"))


@dataclass(eq=False)
class Pass:
    """A call of `backward` or `autograd.grad`, as it is remembered. It holds no graph."""

    stack: Stack
    step: int
    accumulates: bool
    retains: bool
    creates_graph: bool
    # The next node's sequence number at the call, and the number of the latest optimizer update before it.
    sequence: int
    update: int
    # In a deep step, by a node's sequence number: that of each node which used its result, and where.
    users: dict[int, list[tuple[int, Stack]]] | None = None
    # The sequence numbers of the results that `autograd.grad` differentiates by.
    by: frozenset[int] = frozenset()

    @property
    def name(self) -> str:
        return "backward()" if self.accumulates else "autograd.grad()"

    def at(self, note: str = "") -> Location | None:
        return place(self.stack, note)


@dataclass(eq=False)
class Backward:
    """A pass while it runs."""

    record: Pass
    roots: list[torch.Tensor]
    # Inside another, as in reentrant checkpointing.
    nested: bool
    # What `autograd.grad` differentiates by.
    inputs: list[torch.Tensor] = field(default_factory=list)
    handles: list[Any] = field(default_factory=list)

    @functools.cached_property
    def nodes(self) -> list[private.Node]:
        edges = (torch.autograd.graph.get_gradient_edge(root) for root in self.roots if root.requires_grad)
        return [edge.node for edge in edges]

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.nodes)


class _Guard:
    """Around all the doctor's own work: no function mode or profiler sees it, and its faults don't reach the script."""

    __slots__ = ("_hidden", "_ledger")

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __enter__(self) -> None:
        self._hidden = private.without_torch_function()
        self._hidden.__enter__()
        private.pause_profiler(True)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        private.pause_profiler(False)
        self._hidden.__exit__(None, None, None)
        if not isinstance(error, Exception):
            return False
        if not isinstance(error, RecursionError):
            self._ledger.fault(error)
        return True


class Run:
    def __init__(self, ledger: Ledger, user: UserCode, deep_from: int | None) -> None:
        self.ledger, self.user = ledger, user
        self.guarded = functools.partial(_Guard, ledger)
        # A step ends with each call of backward().
        self.step = 1
        self.schedule = Schedule(deep_from)
        self.stamps = Stamps(user, self.guarded)
        self.writes = WriteLog(user)
        self.training = Training(user, lambda: self.step, self.guarded)
        # At the latest call of backward().
        self.gradients_were_off = self.retaining = False
        self.passes: collections.deque[Pass] = collections.deque(maxlen=64)

    @property
    def deep(self) -> bool:
        return self.schedule.depth is Depth.DEEP

    def rerun(self, step: int) -> str | None:
        """The advice to follow that step closely. None if the user has asked for just that."""
        # One step early, since what fails in a step may have been computed after the backward before it.
        first = max(step - 1, 1)
        if self.schedule.deep_from is not None and self.schedule.deep_from <= first:
            return None
        return f"run again with --deep-from {first} (in a notebook, gw.watch(deep=True))"

    def report(self, finding: Finding | None, step: int | None = None) -> None:
        if finding is not None:
            self.ledger.add(finding, step or self.step)

    def in_other_tool(self, *, gradcheck: bool = True) -> bool:
        """Whether gradcheck or our own `check` is calling, both of which provoke failures on purpose."""
        for frame in all_frames(sys._getframe(1)):
            file = frame.f_code.co_filename
            if (gradcheck and file.endswith(_GRADCHECK)) or file.startswith(_OTHER_TOOLS):
                return True
        return False

    def look(self, frames: Iterable[FrameType] | None = None) -> list[tuple[Holder, Any]]:
        """All that the user's variables hold, in these frames or in those that are running."""
        return holders.search(self.user, holders.roots(self.user.frames() if frames is None else frames))
