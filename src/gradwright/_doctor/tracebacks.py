"""Keeps the doctor out of the script's tracebacks and warnings."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType

from .._findings.sources import PACKAGE_FOLDER
from .evidence.sites import all_frames
from .probes.patching import patched

_OURS = tuple(PACKAGE_FOLDER + name for name in ("_doctor", "_contract"))


def _is_our_dispatch(frame: FrameType) -> bool:
    mode = frame.f_locals.get("mode") if frame.f_code.co_name == "handle_torch_function" else None
    return type(mode).__module__.startswith("gradwright._doctor.")


def _cleaned(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        if _is_our_dispatch(entry.tb_frame):
            # Under a function mode, a Python function of torch hands itself to the mode, which calls it again.
            del kept[-1:]
        elif not entry.tb_frame.f_code.co_filename.startswith(_OURS):
            kept.append(entry)
        entry = entry.tb_next
    for old in reversed(kept):
        entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    return entry


def clean(error: BaseException) -> None:
    """Takes our frames out of the traceback of `error`, and of the exceptions that led to it."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            current.__traceback__ = _cleaned(current.__traceback__)
            pending += (current.__cause__, current.__context__)


def _caller_behind(file: str) -> FrameType | None:
    """The frame that would have stood in the place of our innermost one in that file."""
    frames = itertools.dropwhile(lambda frame: frame.f_code.co_filename != file, all_frames(sys._getframe(1)))
    frame = next((frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)), None)
    if frame is not None and frame.f_back is not None and _is_our_dispatch(frame):
        return frame.f_back.f_back
    return frame


@contextlib.contextmanager
def warnings_from_their_callers() -> Iterator[None]:
    """A warning of torch names the line that called it, which is ours when we pass a call on."""
    show = warnings._showwarnmsg  # type: ignore[attr-defined]

    def relocate(warning: warnings.WarningMessage) -> None:
        frame = _caller_behind(warning.filename) if warning.filename.startswith(_OURS) else None
        if frame is None:
            show(warning)
            return
        file, scope = frame.f_code.co_filename, frame.f_globals
        registry = scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(warning.message, warning.category, file, frame.f_lineno, scope.get("__name__"), registry)

    with patched(warnings, "_showwarnmsg", relocate):
        yield
