"""Looks at memory that NumPy shares, between the user's lines: a write through NumPy is invisible to torch."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ..evidence import values
from ..evidence.sites import Site, UserCode
from .writes import Write, WriteLog

_MOST_TENSORS = 8
# In elements. Each look also counts as _LOOK of them.
_BUDGET, _LOOK = 400_000_000, 100_000


class LineWatch:
    def __init__(
        self, user: UserCode, log: WriteLog, guarded: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._user, self._log, self._guarded = user, log, guarded
        self._watched: dict[int, tuple[torch.Tensor, int]] = {}
        self._last: Site | None = None
        self._budget = 0
        self._tracer = self._trace

    def add(self, tensor: torch.Tensor) -> None:
        # A debugger or a coverage tool keeps its place.
        taken = sys.gettrace() not in (None, self._tracer)
        if taken or len(self._watched) >= _MOST_TENSORS or tensor.data_ptr() in self._watched:
            return
        self._watched[tensor.data_ptr()] = (tensor.detach(), values.fingerprint(tensor))
        if sys.gettrace() is None:
            self._budget, self._last = _BUDGET, self._user.innermost(sys._getframe())
            for frame in self._user.frames():
                frame.f_trace = self._tracer
            sys.settrace(self._tracer)

    def stop(self) -> None:
        if not self._watched:
            return
        self._look()
        self._watched.clear()
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        for frame in self._user.frames():
            if frame.f_trace is self._tracer:
                frame.f_trace = None

    def _look(self) -> None:
        for address, (tensor, old) in self._watched.items():
            self._budget -= tensor.numel() + _LOOK
            new = values.fingerprint(tensor) if values.is_readable(tensor) else old
            if new != old and self._last is not None:
                self._watched[address] = (tensor, new)
                self._log.add(Write(address, None, self._last, "numpy"))

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._watched or not self._user.owns(frame):
            return None
        with self._guarded():
            self._look()
            self._last = self._user.innermost(frame.f_back if event == "return" else frame)
            if self._budget < 0:
                self.stop()
        return self._tracer if self._watched else None
