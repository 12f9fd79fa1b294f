"""Marks each autograd node with the line and the step that made it.

Anomaly mode has every new node ask Python for a stack trace. We answer with a stamp that all the nodes of one line and
step share. That is far cheaper than a trace, and the stamp's reference count says how many of those nodes are alive.
"""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..._findings.finding import Location
from ..._torch_private import autograd as private
from ..._torch_private.functions import never_compile, next_node_number
from ..evidence.sites import Site, Stack, UserCode
from .patching import patched

_QUIET = r"(Error detected in|\s*Previous calculation was induced by) .*Traceback of forward call"
_MOST_CODES = 2000
# In frames, from a layer's forward through Module.__call__ to the line that calls it. No other layer fits in between.
_DIRECT_CALL = 4
_UNKNOWN: Any = object()


class Generation:
    """The stamps of one step. It lives as long as any node of that step."""

    __slots__ = ("__weakref__", "owner", "stamps", "step")

    def __init__(self, owner: "Stamps", step: int) -> None:
        self.owner, self.step = owner, step
        self.stamps: list[weakref.ref[Stamp]] = []

    def alive(self) -> list[tuple[Site, int]]:
        """How many nodes there still are of each stamp."""
        found = []
        for reference in self.stamps:
            # Less the reference of the call itself. While the step lasts, our own table has one too.
            nodes = sys.getrefcount(reference()) - 1 - (self is self.owner.generation)
            stamp = reference()
            if stamp is not None and nodes > 0:
                found.append((stamp.stack[0], nodes))
            del stamp
        return found


class Stamp(list[str]):
    """A list, as torch expects. It has the lines of a real trace only if the script asked for anomaly mode itself."""

    __slots__ = ("__weakref__", "generation", "stack", "through")
    generation: Generation
    # Only the innermost frame, outside deep steps.
    stack: Stack
    # The id of the library's code that made its first node, if the line called that directly.
    through: int

    def __iter__(self) -> Iterator[str]:
        self.generation.owner.node_failed(self)
        return super().__iter__()


def stamp_of(node: private.Node) -> Stamp | None:
    stamp = private.stack_of(node)
    return stamp if type(stamp) is Stamp and stamp.stack else None


def made_at(node: private.Node) -> Stack:
    stamp = stamp_of(node)
    return () if stamp is None else stamp.stack


def step_of(node: private.Node) -> int | None:
    stamp = stamp_of(node)
    return None if stamp is None else stamp.generation.step


def where(node: private.Node, note: str = "") -> Location | None:
    stack = made_at(node)
    return stack[0].at(note) if stack else None


class Stamps:
    def __init__(self, user: UserCode, guarded: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._user, self._guarded = user, guarded
        self.generations: weakref.WeakValueDictionary[int, Generation] = weakref.WeakValueDictionary()
        self.generation = self.generations[1] = Generation(self, 1)
        self._nowhere = self._new(())
        # By the id of a code object, which `_codes` keeps alive: this step's stamps by instruction. None in a library.
        self._tables: dict[int, dict[int, Stamp] | None] = {}
        self._own: list[dict[int, Stamp]] = []
        self._codes: list[Any] = []
        self._whole: dict[Stack, Stamp] = {}
        self.whole_stacks = True
        # The sequence number of the first node of this step's forward pass. What follows a backward, such as the
        # update of a running average, comes before it.
        self.forward_start: int | None = 0
        self._early: list[Site] = []
        self.new_lines = False
        self.in_backward = 0
        self.failed: Stamp | None = None
        # What the script believes: whether anomaly mode is on, and whether it checks for NaN.
        self.anomaly = (False, True)
        self._filter: Any = None
        # Counts down the nodes until `on_many` is called.
        self.countdown = [sys.maxsize]
        self.on_many: Callable[[], None] = lambda: None
        self.on_graph: Callable[[], None] = lambda: None
        self.on_forward: Callable[[], None] = lambda: None
        self.on_line: Callable[[FrameType, Stamp], None] = lambda frame, stamp: None

    def _new(self, stack: Stack) -> Stamp:
        stamp = Stamp()
        stamp.stack, stamp.through = stack, 0
        stamp.generation = self.generation if stack else Generation(self, 0)
        stamp.generation.stamps.append(weakref.ref(stamp))
        return stamp

    def next_step(self, step: int, *, whole_stacks: bool) -> None:
        if self.forward_start is None:
            for site in self._early:
                site.in_forward = True
        self._early, self.forward_start, self.new_lines, self.whole_stacks = [], None, False, whole_stacks
        self.generation = self.generations[step] = Generation(self, step)
        self._forget()

    def nodes_alive(self) -> int:
        """Under a leak there is a generation for each step, so the old ones are estimated from a few."""
        generations = list(self.generations.values())
        old, recent = generations[:-8], generations[-8:]
        sample = old[:: len(old) // 8 + 1]
        counts = [sum(nodes for g in group for _, nodes in g.alive()) for group in (recent, sample)]
        return counts[0] + (counts[1] * len(old) // len(sample) if sample else 0)

    def _forget(self) -> None:
        self._whole.clear()
        if len(self._codes) > _MOST_CODES:
            self._tables.clear()
            self._codes.clear()
            self._own.clear()
        for table in self._own:
            table.clear()

    def _table_for(self, frame: FrameType) -> dict[int, Stamp] | None:
        table: dict[int, Stamp] | None = {} if self._user.owns(frame) else None
        self._codes.append(frame.f_code)
        self._tables[id(frame.f_code)] = table
        if table is not None:
            self._own.append(table)
        return table

    def _first_of_its_line(self, frame: FrameType, table: dict[int, Stamp]) -> Stamp:
        site = self._user.site_of(frame)
        assert site is not None
        stack = self._user.stack(frame) if self.whole_stacks else (site,)
        stamp = self._whole.get(stack)
        if stamp is not None:
            return stamp
        stamp = self._new(stack)
        if self.anomaly[0]:
            stamp += self._real_trace()[:-3]
        elif self.whole_stacks:
            self._whole[stack] = stamp
        else:
            table[frame.f_lasti] = stamp
        self.on_graph()
        self.new_lines |= site.in_forward is None
        if self.forward_start is not None:
            site.in_forward = True
        elif site.in_forward:
            self.forward_start = next_node_number() - 1
            if self.whole_stacks:
                with self._guarded():
                    self.on_forward()
        else:
            site.in_forward = False
            self._early.append(site)
        if site.code.co_name == "forward" and self.whole_stacks:
            with self._guarded():
                self.on_line(frame, stamp)
        return stamp

    def _many_nodes(self) -> None:
        self.countdown[0] = sys.maxsize
        with self._guarded():
            self.on_many()

    def _walk(self, frame: FrameType | None, depths: dict[int, int]) -> Stamp:
        """The stamp of the innermost line of the user's, from `frame` outwards."""
        innermost, depth, table_of = id(frame and frame.f_code), 1, self._tables.get
        while frame is not None:
            table = table_of(id(frame.f_code), _UNKNOWN)
            if table is _UNKNOWN:
                table = self._table_for(frame)
            if table is not None:
                stamp: Stamp | None = table.get(frame.f_lasti)
                if stamp is None:
                    stamp = self._first_of_its_line(frame, table)
                    if 1 < depth <= _DIRECT_CALL:
                        stamp.through, depths[innermost] = innermost, depth
                return stamp
            frame, depth = frame.f_back, depth + 1
        return self._nowhere

    def _formatter(self) -> Callable[[], Stamp]:
        # This runs for every node, so the usual cases come first, and keep to local names and a few lookups.
        table_of, countdown, caller = self._tables.get, self.countdown, sys._getframe
        # By the id of a library's code: how many frames up the user's line was when that code last made a node.
        depths: dict[int, int] = {}

        def format_stack() -> Stamp:
            try:
                countdown[0] = left = countdown[0] - 1
                if left < 0:
                    self._many_nodes()
                frame = caller(1)
                table = table_of(innermost := id(frame.f_code))
                if table:
                    if (stamp := table.get(frame.f_lasti)) is not None:
                        return stamp
                elif innermost in depths:
                    # Python makes an object for each frame that is walked through, so we jump over them.
                    outer = caller(depths[innermost])
                    table = table_of(id(outer.f_code))
                    if table and (stamp := table.get(outer.f_lasti)) is not None and stamp.through == innermost:
                        return stamp
            except Exception:
                pass
            try:
                return self._walk(caller(1), depths)
            except Exception:
                # Such as a thread of C++ that has no Python frame, or a stack that is nearly full.
                return self._nowhere

        never_compile(format_stack.__code__, nor_callees=True)
        return format_stack

    def node_failed(self, stamp: Stamp) -> None:
        """Torch is about to warn with the stamp's trace. Alone, the script would have had no such warning."""
        if not self.in_backward:
            return
        self.failed = stamp if self.failed is None else self.failed
        if not self.anomaly[0] and self._filter is None:
            warnings.filterwarnings("ignore", _QUIET)
            self._filter = warnings.filters[0]

    def take_failure(self, error: BaseException) -> Stamp | None:
        """The stamp of the node that raised `error`, whose text becomes what it would have been without us."""
        stamp, self.failed = self.failed, None
        if self._filter in warnings.filters:
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
        self._filter = None
        if not self.anomaly[0] and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (error.args[0].replace(private.ANOMALY_HINT, private.PLAIN_HINT),)
        return stamp if stamp is not None and stamp.stack else None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The script still sees, and sets, an anomaly mode of its own."""
        switch = torch.set_anomaly_enabled
        self._real_trace = getattr(*private.STACK_FORMATTER)

        def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
            switch(enabled, check_nan)
            self.anomaly = (enabled, check_nan)
            self._forget()
            switch(True, enabled and check_nan)

        self.anomaly = (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        with (
            private.dead_nodes_readable(),
            patched(*private.STACK_FORMATTER, self._formatter()),
            patched(torch, "set_anomaly_enabled", set_anomaly_enabled),
            patched(torch, "is_anomaly_enabled", lambda: self.anomaly[0]),
            patched(torch, "is_anomaly_check_nan_enabled", lambda: self.anomaly[1]),
        ):
            set_anomaly_enabled(*self.anomaly)
            try:
                yield
            finally:
                switch(*self.anomaly)
                self._forget()
