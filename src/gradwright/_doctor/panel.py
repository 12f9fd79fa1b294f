"""All the diagnoses of one run, joined to the probes that feed them."""

import re

from .accounts.by_hand import UpdatesByHand
from .accounts.outdated import OutdatedCopies
from .accounts.picture import Picture
from .accounts.terms import Terms
from .accounts.updates import Updates
from .diagnoses.exceptions import Crash
from .diagnoses.functions import Functions
from .diagnoses.silent_writes import SilentWrites
from .diagnoses.stale_graph import StaleGraphs
from .follower import Follower
from .leaks.growth import MemoryGrowth
from .leaks.held_graphs import HeldGraphs
from .nonfinite.compiled import CompiledCode
from .nonfinite.sentinel import Sentinel
from .nonfinite.trails import Trails
from .probes.lines import LineWatch
from .run import Run
from .untrained.cuts import Cuts
from .untrained.remade import RemadeLayers
from .untrained.suspects import Untrained

_ABOUT_NAN = re.compile(
    r"\b(nan|inf|infinite|finite|invalid values|between 0 and 1|failed to converge)\b", re.IGNORECASE
)


class Panel:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.lines, self.trails = LineWatch(run.user, run.writes, run.guarded), Trails(run)
        self.silent = SilentWrites(run, self.lines)
        self.cuts = Cuts(run, self.silent.node_made)
        follower = Follower(run, self.trails, self.cuts, self.silent, self.lines)
        self.mode = follower.mode
        self.compiled = CompiledCode(run)
        self.sentinel, self.stale = Sentinel(run, self.trails, self.compiled), StaleGraphs(run)
        self.held, self.growth = HeldGraphs(run), MemoryGrowth(run)
        self.functions = Functions(run, self.silent.function_ran)
        self.untrained = Untrained(run, self.cuts, lambda: self.sentinel.gradient_norms, self.functions.bypassed)
        run.stamps.on_forward, run.stamps.on_many = self.stale.forward_begins, self.held.many_nodes
        run.stamps.on_line, run.writes.on_new = self.functions.line_made_node, self.silent.first_write
        run.stamps.on_graph, run.training.on_change = follower.graph_grows, run.schedule.request_deep
        run.writes.on_any = self.mode.settle
        run.training.on_birth = RemadeLayers(run).layer_made
        run.training.on_optimiser = lambda: run.schedule.new_model(run.step) if run.step > 1 else None
        self.updates, self.by_hand, self.outdated = Updates(run), UpdatesByHand(run), OutdatedCopies(run)
        self.picture = Picture(run, self.cuts, self.updates)
        self.terms = Terms(run, self.cuts, self.picture)
        self.per_step = (self.untrained, self.terms, self.growth, self.silent, self.cuts, self.trails, follower)
        self.at_the_end = (self.sentinel, self.held, self.untrained, self.terms, self.picture)

    def explain(self, error: BaseException | None) -> None:
        """A library may have raised its own exception from the one that matters."""
        for _ in range(4):
            if error is None:
                return
            crash = Crash(self._run, self.cuts, error)
            finding = crash.diagnose()
            if not self._run.ledger.has_error_in(self._run.step):
                self._run.report(finding)
            if finding is None and (_ABOUT_NAN.search(str(error)) or isinstance(error, AssertionError)):
                self.sentinel.crashed(crash.frames, type(error).__name__)
            error = None if finding else error.__cause__

    def forget_tensors(self) -> None:
        for part in (self._run.training, self.cuts, self.untrained, self.by_hand):
            part.forget_tensors()
