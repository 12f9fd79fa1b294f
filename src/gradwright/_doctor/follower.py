"""Gives each operation of a closely watched step to the diagnoses that want it."""

import collections

import torch

from .._torch_private.functions import base_of, version
from .diagnoses.silent_writes import SilentWrites
from .evidence import values
from .nonfinite.origin import HAZARDS, HIDERS, ROWS, finding
from .nonfinite.trails import Trails
from .probes.lines import LineWatch
from .probes.operations import Operation, Operations
from .probes.writes import Write
from .run import Run
from .untrained.cuts import Cuts

# Questions about a tensor, and calls that we hear of in another way.
_PASSED_ON = frozenset(
    (
        *("size", "dim", "numel", "stride", "is_floating_point", "is_complex", "is_contiguous", "data_ptr", "__len__"),
        *("__hash__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "untyped_storage", "element_size"),
        *("backward", "grad", "register_hook", "retain_grad", "_set_grad_enabled", "__bool__", "__index__", "__iter__"),
    )
)
# In a loop over time or layers, a call that has extended the graph this often is taken to go on doing just that.
_ROUTINE = 4
_MOST_REFUSED, _MOST_SKIPPED = 1000, 16
_TESTS = ("isnan", "isinf", "isfinite")


class Follower:
    def __init__(self, run: Run, trails: Trails, cuts: Cuts, silent: SilentWrites, lines: LineWatch) -> None:
        self._run, self._trails, self._cuts, self._silent, self._lines = run, trails, cuts, silent, lines
        self.mode = Operations(self, run.guarded)
        self._routine: collections.Counter[tuple[int, int]] = collections.Counter()
        # The latest calls in a row for which the step had no time left.
        self._refused = 0
        # The bad losses since the last backward.
        self._skipped = 0
        self._compiled = False

    def step_ended(self) -> None:
        self._routine.clear()
        self._refused = self._skipped = 0
        self._compiled = False

    def graph_grows(self) -> None:
        """What came before the step's first node, such as preparing the data, doesn't count against its graph."""
        if self._run.deep and self._run.schedule.renew():
            self._refused = 0
            self.mode.switch_soon(not self._compiled, self._run.user.owns)

    def _tested(self, tensor: torch.Tensor) -> None:
        """A script that skips a bad loss never lets it reach a backward."""
        origin = self._trails.known(tensor) if tensor.requires_grad and not tensor.dim() else None
        if origin is not None and origin.root.reason != "unknown" and not values.is_finite(tensor):
            self._skipped, step = self._skipped + 1, self._run.step
            severity = "warning" if self._skipped >= _MOST_SKIPPED else "note"
            self._run.report(finding(origin, "a loss that the script tests", step, self._run.rerun(step), severity))

    def wants(self, spelling: str) -> bool:
        self._run.schedule.spend(8)
        return spelling not in _PASSED_ON and not spelling.startswith("_record_function")

    def before(self, op: Operation) -> bool:
        run, schedule = self._run, self._run.schedule
        recording = torch.is_grad_enabled()
        if run.writes.paused and not recording:
            return False
        on_graph = run.deep and recording and any(t.requires_grad for t in op.inputs)
        routine = on_graph and self._routine[id(op.frame.f_code), op.frame.f_lasti] >= _ROUTINE
        routine = routine and not (schedule.forced or op.in_place or any(map(self._cuts.through, op.inputs)))
        if not schedule.affords(on_graph=on_graph):
            self._refused += 1
            if self._refused == _MOST_REFUSED:
                # Even passing calls on is slow for a long run of small ones, as in preparing data or in inference.
                self.mode.switch_soon(False, run.user.owns)
                run.stamps.whole_stacks &= schedule.affords(on_graph=True)
            return False
        self._refused = 0
        if op.name in _TESTS and op.inputs:
            self._tested(op.inputs[0])
        if (routine or not run.deep) and not self._trails.needs(op):
            return False
        self._trails.before(op)
        if run.deep:
            op.versions = [version(tensor) for tensor in op.inputs]
        return True

    def after(self, op: Operation) -> None:
        run = self._run
        if run.deep:
            run.schedule.spend(120)
            run.schedule.hazards |= self._is_hazard(op)
            for tensor, old in zip(op.inputs, op.versions, strict=True):
                if version(tensor) != old and values.is_readable(tensor) and (site := run.user.innermost(op.frame)):
                    run.writes.add(Write(tensor.data_ptr(), old, site, op.spelling, base_of(tensor) is not None))
            if self._cuts.operation_ran(op):
                self._routine[id(op.frame.f_code), op.frame.f_lasti] += 1
            self._silent.operation_ran(op)
        self._trails.after(op)

    def _is_hazard(self, op: Operation) -> bool:
        """Whether later steps are worth following because of it."""
        second = op.operands[1] if len(op.operands) > 1 else None
        if op.name in ("div", "pow") and isinstance(second, int | float):
            return op.name == "pow" and second < 1
        if op.name in ROWS:
            masks = (value for name, value in op.kwargs.items() if name.endswith("mask"))
            return self._trails.live or any(mask is not None for mask in masks)
        if op.name == "getitem":
            return any(tensor.dtype == torch.bool for tensor in op.inputs[1:])
        return op.name in HAZARDS or op.name in HIDERS

    def compiled_code_entered(self) -> None:
        self._compiled = True
        self.mode.switch(False)
        self._lines.stop()
