"""A backward that runs forward's code again must give it the random numbers that forward drew."""

import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._findings.finding import Finding, Location
from .._objects.functions import backward_of, in_torch
from .._torch_private.autograd import ENGINE_CALL
from . import codes, source

_REWINDS = ("set_rng_state", "set_rng_state_all", "manual_seed")
_MOST_LOOKS = 400


def random_state() -> tuple[int, ...]:
    """A fingerprint of torch's generators."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return tuple(map(_fingerprint, states))


def _fingerprint(state: torch.Tensor) -> int:
    return hash(tuple((state.view(torch.int64) if len(state) % 8 == 0 else state).tolist()))


@dataclass(frozen=True)
class Draws:
    """The generators' state around a forward that drew from them."""

    before: tuple[int, ...]
    after: tuple[int, ...]


class Redraws:
    """Follows one backward of such a forward. `Writes` shows it each line and each call."""

    def __init__(self, function: Any, draws: Draws) -> None:
        self._function, self._draws, self._state = function, draws, random_state()
        self._looks = _MOST_LOOKS
        # None until backward sets the generator. Then whether it may have set it right.
        self._rewinds: bool | None = None
        self._differentiates = self._drew = False
        self._line: int | None = None

    def sees(self, frame: types.FrameType, event: str, line: int | None) -> None:
        """`line` is the one of backward that ran last."""
        name = frame.f_code.co_name if event == "call" and in_torch(frame.f_code) else ""
        self._differentiates |= name == ENGINE_CALL[1]
        if self._rewinds or self._drew:
            return
        if self._looks and (event != "call" or name in ("__enter__", "__exit__", ENGINE_CALL[1], *_REWINDS)):
            self._looks -= 1
            state, self._state = self._state, random_state()
            # Random numbers that are drawn with gradients off, as for rounding, are no part of a recomputation.
            if self._state not in (state, self._draws.before, self._draws.after) and torch.is_grad_enabled():
                self._drew, self._line = True, line
        if name in _REWINDS and self._rewinds is None and frame.f_back and not in_torch(frame.f_back.f_code):
            wanted = frame.f_locals.get("new_state")
            self._rewinds = not (torch.is_tensor(wanted) and _fingerprint(wanted) == self._draws.after[0])
            self._rewinds |= self._draws.before[0] == self._draws.after[0]

    def judge(self) -> Iterator[Finding]:
        if not (self._drew and self._differentiates) or _sets_a_generator(self._function):
            return
        at = source.at(backward_of(self._function), None)
        when = "before forward draws anything, not after" if self._rewinds is False else "at the start of forward"
        yield codes.REDRAWN(
            f"{self._function.__name__}.backward runs random code again and draws other numbers than forward did, so "
            "the gradient belongs to another dropout mask or noise than the loss",
            Location(at.file, self._line or at.line),
            help=f"Keep ctx.random = torch.get_rng_state() {when}. In backward, recompute inside "
            "`with torch.random.fork_rng():`, after torch.set_rng_state(ctx.random).\n"
            "torch.utils.checkpoint.checkpoint(..., use_reentrant=False) does all that.",
        )


def _sets_a_generator(function: Any) -> bool:
    """Through a Generator's own methods, which are C and so go unseen."""
    code = source.code_of(backward_of(function))
    return code is not None and not {"set_state", "manual_seed"}.isdisjoint(code.co_names)
