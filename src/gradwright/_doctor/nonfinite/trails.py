"""Follows each NaN and inf from the operation that made it. A finite result ends a trail, so masks raise no alarm."""

import math
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch_private.functions import base_of
from ..evidence import values
from ..probes.operations import Operation
from ..run import Run
from .data import data_origin
from .origin import HAZARDS, HIDERS, Origin, classify, operand_values

_FILLERS = ("full", "full_like", "new_full", "fill", "masked_fill", "where", "setitem", "index_fill", "pad", "scatter")
_CONVERTERS = ("tensor", "as_tensor", "asarray", "new_tensor")
# Looking for a data set's variable is slow, and a mask may be made from NumPy in every step.
_MOST_SEARCHES = 8


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    base = base_of(tensor)
    return tensor if base is None else base


class Trails:
    def __init__(self, run: Run) -> None:
        self._run = run
        # By storage, so that views need no entry: the origins of its "NaN" and of its "inf".
        self._origins: Any = WeakIdKeyDictionary()
        # Whether this step has met a value that isn't finite. Until then, only the hazards need a look.
        self.live = False
        self.latest: Origin | None = None
        self._searches = 0

    def step_ended(self) -> None:
        self.live, self.latest, self._searches = False, None, 0

    def known(self, tensor: torch.Tensor, what: str | None = None) -> Origin | None:
        if not values.is_float(tensor) or not self._origins:
            return None
        origins: dict[str, Origin] = self._origins.get(tensor.untyped_storage(), {})
        return origins.get((what or values.worst(tensor)).lstrip("-")) if origins else None

    def mark(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._origins.setdefault(tensor.untyped_storage(), {})[values.worst(tensor).lstrip("-")] = origin
        self.live, self.latest = True, origin

    def needs(self, op: Operation) -> bool:
        """Whether to look at it even where most operations are passed by."""
        return self.live or op.name in HAZARDS or op.name in _FILLERS or op.name == "mean"

    def before(self, op: Operation) -> None:
        if op.in_place and op.inputs and op.name not in ("copy", "zero", "fill", "normal", "uniform"):
            op.spoiled = not values.is_finite(op.inputs[0])

    def after(self, op: Operation) -> None:
        if op.name.startswith(("empty", "new_empty")) and not self._run.user.owns(op.frame):
            # A library fills it next.
            return
        for output in filter(values.is_float, op.outputs):
            if not op.in_place and any(_whole(output) is _whole(tensor) for tensor in op.inputs[:1]):
                continue
            self._run.schedule.spend(15 + output.numel() / 5000)
            if not values.is_finite(output):
                self._continue(op, output)
            elif self.live and op.name in HIDERS:
                self._hide(op)

    def _hide(self, op: Operation) -> None:
        site = self._run.user.innermost(op.frame)
        for tensor in op.inputs:
            origin = None if values.is_finite(tensor) else self.known(tensor)
            if origin is not None and site is not None:
                origin.root.hidden_by = origin.hidden_by = ("indexing" if op.name == "getitem" else op.name, site)

    def _source(self, op: Operation, tensor: torch.Tensor, what: str) -> Origin:
        """The origin of an operand, which may have come from where we weren't looking."""
        run, origin = self._run, self.known(tensor, what)
        if origin is None:
            stack, self._searches = run.user.stack(op.frame), self._searches + 1
            if tensor.requires_grad and (tensor.grad_fn or isinstance(tensor, torch.nn.Parameter)):
                origin = Origin(what, "unknown", op.name, stack, run.step)
            elif self._searches > _MOST_SEARCHES or values.is_finite(tensor):
                origin = Origin(
                    what, "data", f"an input of {values.describe(tensor)}", stack, run.step, certain=run.deep
                )
            else:
                origin = data_origin(run, tensor, stack, certain=run.deep)
            self._origins.setdefault(tensor.untyped_storage(), {})[what.lstrip("-")] = origin
        return origin

    def _continue(self, op: Operation, output: torch.Tensor) -> None:
        what, run, in_place = values.worst(output), self._run, op.in_place
        others = op.inputs[1:] if in_place else op.inputs
        bad = [(t, values.worst(t)) for t in others if not values.is_finite(t)]
        if op.spoiled:
            bad.insert(0, (output, what if self.known(output, what) or not self.known(output, "inf") else "inf"))
        same = next((t for t, kind in bad if (kind == "NaN") == (what == "NaN")), None)
        if same is not None:
            self.mark(output, self._source(op, same, what))
            return
        stack = run.user.stack(op.frame)
        if op.name in _CONVERTERS and not op.inputs and (output.numel() > 1 or what == "NaN"):
            self.mark(output, self._source(op, output, what))
            return
        text, numbers = ("", []) if in_place else operand_values(op.name, op.operands, output)
        reason = classify(op.name, what, numbers, output.dtype)
        written_out = any(isinstance(v, float) and not math.isfinite(v) for v in (*op.args, *op.kwargs.values()))
        if written_out or (op.name in _CONVERTERS and not op.inputs):
            reason = "constant"
        parent = self._source(op, *bad[0]) if bad else None
        dtype = str(output.dtype).removeprefix("torch.")
        self.mark(
            output, Origin(what, reason, op.name, stack, run.step, text, parent=parent, dtype=dtype, numbers=numbers)
        )
