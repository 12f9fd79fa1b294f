"""Notices which tensors a forward or backward overwrites, and on which line."""

import ast
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._findings.finding import Location
from .._torch_private.functions import never_compile, version
from . import source

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A long Python loop would crawl if we stopped at each of its lines.
_MOST_LINES = 1000
_SAMPLE = 64


def checksum(tensor: torch.Tensor) -> int | None:
    """Shows a write through `.data` or NumPy, which leaves the version as it was."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    bits = plain.view(_INTEGERS[plain.element_size()])
    # A sum misses a change of order, and signs that flip in pairs. A few elements in their order show those.
    sample: list[slice] = []
    room = _SAMPLE
    for size in reversed(bits.shape):
        sample.insert(0, slice(None, None, -(-size // room) or 1))
        room = max(room // max(size, 1), 1)
    return hash((int(bits.sum()), *bits[tuple(sample)].reshape(-1).tolist()))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (tensor.shape, tensor.stride()) if tensor.layout is torch.strided and not tensor.is_nested else ()


class Writes:
    """Watches some named tensors for the length of one call of `method`."""

    def __init__(
        self,
        method: Any,
        tensors: dict[str, torch.Tensor],
        guarded: Callable[[], AbstractContextManager[None]],
        also: Callable[[types.FrameType, str, int | None], None] | None = None,
    ) -> None:
        """`also` is told of each call and each line, with the line of `method` that ran last."""
        self._also = also
        self._method, self._code, self._guarded = method, source.code_of(method), guarded
        self.tensors = tensors
        self._before = {name: (version(t), checksum(t)) for name, t in tensors.items()}
        self._layouts = {name: _layout(t) for name, t in tensors.items()}
        self._lines: dict[str, Location] = {}
        self._running: tuple[str, int] | None = None
        self._budget = _MOST_LINES
        self.last_line: int | None = None

    def start(self) -> None:
        # There is one trace function for a thread, and a debugger's or coverage's comes first.
        if sys.gettrace() is None:
            sys.settrace(self._enter)

    def stop(self) -> None:
        if sys.gettrace() == self._enter:
            sys.settrace(None)

    def _enter(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._also is not None:
            with self._guarded():
                self._also(frame, event, self.last_line)
        ours = self._code is not None and frame.f_code.co_filename == self._code.co_filename
        return self._step if ours and self._budget > 0 else None

    def _step(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        self._budget -= 1
        if self._budget <= 0:
            self.last_line = None
            frame.f_trace = None
            return None
        with self._guarded():
            if self._also is not None:
                self._also(frame, event, self.last_line)
            for name, tensor in self.tensors.items():
                if self._running and name not in self._lines and version(tensor) != self._before[name][0]:
                    self._changed(name, Location(*self._running))
            if frame.f_code is self._code:
                self.last_line = frame.f_lineno
            caller = frame.f_back
            returning = event == "return" and caller and caller.f_code.co_filename == frame.f_code.co_filename
            self._running = frame.f_code.co_filename, (caller if caller and returning else frame).f_lineno
        return self._step

    def _changed(self, name: str, line: Location) -> None:
        """Giving a view another shape in place counts as a write for all of its base, though no element changes."""
        tensor = self.tensors[name]
        if source.only_reshapes(line.text) and _layout(tensor) == self._layouts[name]:
            self._before[name] = version(tensor), self._before[name][1]
        else:
            self._lines[name] = line

    def found(self) -> dict[str, Location]:
        """The name of each tensor that was overwritten, with the line that did it."""
        for name, tensor in self.tensors.items():
            if self.last_line is not None or version(tensor) == self._before[name][0]:
                continue
            # The lines could not be followed, so all of them are read.
            text = "\n".join(ast.unparse(node) for node in source.nodes(self._method) if isinstance(node, ast.stmt))
            if name not in self._lines and source.only_reshapes(text) and _layout(tensor) == self._layouts[name]:
                self._before[name] = version(tensor), self._before[name][1]
        return {
            name: self._lines.get(name) or source.first_write(self._method)
            for name, tensor in self.tensors.items()
            if (version(tensor), checksum(tensor)) != self._before[name]
        }


for _hook in (Writes._enter, Writes._step):
    never_compile(_hook.__code__, nor_callees=True)
