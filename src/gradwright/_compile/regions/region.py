"""A region: a module or function whose calls are served by plans, and which records a new one when none fits."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._capture.traces import Example, State
from ..._findings import codes
from ..._findings.errors import GradwrightError, Unsupported, summary
from ..._findings.finding import Finding
from ..._ir.graph import Kind
from ..._ir.interpret import GuardFailed
from ..._objects.members import modules_of
from ..._objects.state import MISSING
from ..._objects.trees import leaves
from ..._torch_private.apply import intercept_apply
from ..._torch_private.modules import TABLES
from ..op import is_capturing
from .budget import Budget
from .code import EagerRaises
from .plan import NothingToFuse, Plan
from .recording import new_knowledge, record
from .trial import try_out

MAX_PLANS = 8
MAX_RECORDINGS = 16
# A region gives up when this many of its plans have served only the call that they were recorded on.
MAX_UNREPAID = 4
# A plan is dropped once it has been left half-way this much more often than it has served.
MAX_FAILURES = 8
# Every so many calls, a plan is asked whether its backward has mostly had to run the original operators again.
_REVIEW = 8
_FOLLOWED = {int: Kind.INT, float: Kind.FLOAT, torch.Tensor: Kind.TENSOR, torch.nn.Parameter: Kind.TENSOR}


class Region:
    def __init__(self, function: Callable[..., Any], model: torch.nn.Module, budget: Budget, with_cuda: bool) -> None:
        """`model` has the modules whose attributes `function` may assign to."""
        self.function, self.model, self.budget, self.with_cuda = function, model, budget, with_cuda
        self._followed = torch.nn.ModuleList([model])
        # The one that served last comes first.
        self.plans: list[Plan] = []
        # Why a call wasn't served, and whether the region has stopped recording.
        self.refusal: Finding | None = None
        self.is_closed = self.has_nothing = False
        self._knowledge, self._recordings, self._refusals = new_knowledge(), 0, 0
        self._replays = weakref.WeakKeyDictionary[Plan, int]()
        self._lock = threading.Lock()

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the call. MISSING if it is left to the caller, and then nothing has changed."""
        stale, may_record = [], not self.is_closed
        for plan in self.plans:
            if (values := plan.match((args, kwargs))) is None:
                continue
            if not plan.watchlist.holds():
                stale.append(plan)
                continue
            try:
                results = plan.run(values)
            except Exception as error:
                may_record &= type(error) is GuardFailed
                self._note_failure(plan, error)
                continue
            return self._served(plan, results, values)
        if sum(plan.served < 2 for plan in self.plans) >= MAX_UNREPAID:
            self.close("each call needs a recording of its own")
            return MISSING
        if not (may_record and not is_capturing() and self.budget.has_room() and self._lock.acquire(blocking=False)):
            return MISSING
        try:
            for plan in stale:
                self._follow_changes(plan)
            with intercept_apply(None), self.budget.charged():
                new = self._record(args, kwargs)
        finally:
            self._lock.release()
        if new is None:
            return MISSING
        if (values := new.match((args, kwargs))) is None:
            # Trying it out has reset the state, as this call will.
            self.plans = [new, *self.plans][:MAX_PLANS]
            return MISSING
        return self._served(new, new.run(values), values)

    def _served(self, plan: Plan, results: Any, values: tuple[Any, ...]) -> Any:
        if not self.plans or plan is not self.plans[0]:
            self.plans = [plan, *(other for other in self.plans if other is not plan)][:MAX_PLANS]
        if plan.served % _REVIEW == 0:
            before, self._replays[plan] = self._replays.get(plan), plan.replays()
            if before is not None and self._replays[plan] - before >= _REVIEW:
                self.close("its backward is differentiated again, or its state's gradient is watched", has_nothing=True)
        plan.served += 1
        return plan.finish(results, values)

    def close(self, reason: str, *, has_nothing: bool = False) -> None:
        self.plans = []
        self.refusal, self.is_closed, self.has_nothing = codes.CONSTRUCT(reason), True, has_nothing

    def _close_for_late_change(self) -> None:
        self.close("a value that a backward reads is set after forward", has_nothing=True)

    def _drop(self, plan: Plan) -> None:
        self.plans = [other for other in self.plans if other is not plan]

    def _note_failure(self, plan: Plan, error: Exception) -> None:
        plan.failures += not isinstance(error, EagerRaises)
        if plan.failures > MAX_FAILURES + plan.served:
            self.refusal = codes.CONSTRUCT(f"most calls leave the recorded path ({summary(error)})")
            self._drop(plan)

    def _follow_changes(self, plan: Plan) -> None:
        """A number or tensor that the user keeps replacing on a module becomes an input of the next recording."""
        tables = {
            id(table): path
            for path, module in modules_of(self._followed)
            for table in (vars(module), *(vars(module).get(name) for name in TABLES))
        }
        for table, name, old, new in plan.watchlist.changes():
            kind = _FOLLOWED.get(type(old))
            if id(table) in tables and kind is not None and kind is _FOLLOWED.get(type(new)):
                self._knowledge.states.setdefault((*tables[id(table)], name), State(kind))
                self._drop(plan)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        self._recordings += 1
        self.is_closed = self._recordings >= MAX_RECORDINGS
        try:
            if not self.with_cuda and any(torch.is_tensor(leaf) and leaf.is_cuda for leaf in leaves([args, kwargs])):
                raise Unsupported(codes.SIGNATURE('an argument is on a GPU, where only backend="native" compiles'))
            recorded = record(self._followed, Example(args, kwargs, function=self.function), self._knowledge)
            plan = Plan(recorded, self.budget, self._close_for_late_change, with_cuda=self.with_cuda)
            try_out(plan, recorded.trace, self._followed)
            plan.examples = []
            return plan
        except GradwrightError as error:
            self.refusal, self.has_nothing = error.findings[0], isinstance(error, NothingToFuse)
        except Exception as error:
            self.refusal = codes.CONSTRUCT(f"gradwright failed to compile it ({summary(error)})")
        finally:
            self._knowledge.functions.clear()
        # A first call may fill a cache or make a parameter, after which the second can be recorded.
        self._refusals += 1 if self.refusal.code in (codes.SIDE_EFFECT.number, codes.SIGNATURE.number) else 2
        self.is_closed |= self._refusals >= 2 + len(self.plans)
        return None
