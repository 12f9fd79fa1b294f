"""Python state that a model's call writes: memo caches, scratch flags, and settings that it puts back.

A recording makes such writes for real, and undoes them at its end. What a call leaves behind is harmless if no later
call can tell. So each call is recorded again from each state that calls can lead to. It must give the same trace, and
there must be few such states: a counter leads to ever new ones.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import Finding, Location
from .._objects.state import MISSING, Slot
from .._objects.state.slots import attributes_of, content, has_content
from .advice import Stack, with_way_out
from .policy import Outdated
from .signature import is_plain
from .symbols import Symbolic


@dataclass(frozen=True)
class Write:
    """What the user would call a changed object, and the first line that changes it."""

    what: str
    where: Location
    stack: Stack = field(default=(), compare=False)

    def refusal(self) -> Finding:
        message = f"{self.what} is Python state that outlives the call, and is changed here"
        return with_way_out(codes.SIDE_EFFECT(message, self.where), self.stack)


@dataclass(frozen=True)
class Leftover:
    """The value that a call leaves in a slot."""

    slot: Slot
    value: Any
    write: Write


@dataclass
class Leftovers:
    """A state of the world, as its differences from the state that the user gave us."""

    by_slot: dict[Any, Leftover] = field(default_factory=dict)
    # Each says whether one of the calls that led here has computed a tensor.
    makers: Sequence[Callable[[torch.Tensor], bool]] = ()

    def followed_by(self, later: "Leftovers") -> "Leftovers":
        by_slot = self.by_slot | later.by_slot
        return Leftovers(by_slot, [*self.makers, *later.makers])

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        before = [(each.slot, each.slot.read()) for each in self.by_slot.values()]
        try:
            for each in self.by_slot.values():
                each.slot.write(each.value)
            yield
        finally:
            for slot, old in before:
                slot.write(old)

    def first_difference(self, other: "Leftovers") -> Leftover | None:
        """A slot of this state that a later call could tell from that of `other`. Neither may be in place."""
        comparison = _Comparison([*self.makers, *other.makers])
        for key, each in (other.by_slot | self.by_slot).items():
            values = [side.by_slot[key].value if key in side.by_slot else each.slot.read() for side in (self, other)]
            if not comparison.alike(*values):
                return each
        return None


class _Comparison:
    """Compares values by their structure.

    What a call computed counts as alike, since a call that used it would give another trace.
    """

    def __init__(self, makers: Sequence[Callable[[torch.Tensor], bool]]) -> None:
        self.makers = makers
        self.seen: dict[tuple[int, int], Any] = {}

    def _is_computed(self, value: Any) -> bool:
        if issubclass(type(value), Symbolic):
            return True
        return issubclass(type(value), torch.Tensor) and any(made(value) for made in self.makers)

    def alike(self, a: Any, b: Any) -> bool:
        if a is b or (id(a), id(b)) in self.seen:
            return True
        self.seen[id(a), id(b)] = a, b
        kind = type(a)
        if kind is not type(b) or a is MISSING:
            return False
        if issubclass(kind, torch.Tensor | Symbolic):
            return self._is_computed(a) and self._is_computed(b)
        if is_plain(a):
            return repr(a) == repr(b)
        if kind is types.FunctionType:
            parts = [(side.__closure__, side.__defaults__, side.__kwdefaults__, vars(side)) for side in (a, b)]
            return a.__code__ is b.__code__ and self.alike(*parts)
        if issubclass(kind, tuple):
            items = [list(tuple.__iter__(side)) for side in (a, b)]
            return len(items[0]) == len(items[1]) and all(map(self.alike, *items))
        if kind is dict:
            return list(a) == list(b) and all(self.alike(a[key], b[key]) for key in a)
        if has_content(a):
            return self.alike(content(a), content(b)) and self.alike(attributes_of(a), attributes_of(b))
        is_python_object = hasattr(a, "__dict__") and not any("__new__" in vars(cls) for cls in kind.__mro__[:-1])
        return self.alike(attributes_of(a), attributes_of(b)) if is_python_object else (a == b) is True


def lasting_write(left: Sequence[Leftovers], repeats: Sequence[Callable[[], Leftovers | None]]) -> Write | None:
    """A write that a later call can tell, if there is one.

    `left` is what each trace leaves. Each of `repeats` records one trace again, and returns what it leaves, or None if
    the trace has changed.
    """
    try:
        return _lasting_write(left, repeats)
    except Outdated:
        # A symbol of a recording that has ended is the key of something.
        return next(each.write for state in left for each in state.by_slot.values())


def _lasting_write(left: Sequence[Leftovers], repeats: Sequence[Callable[[], Leftovers | None]]) -> Write | None:
    known, pending = [Leftovers()], list(left)
    while pending:
        state = pending.pop(0)
        differences = [state.first_difference(other) for other in known]
        if None in differences:
            continue
        known.append(state)
        newest = differences[-1]
        assert newest is not None
        if len(known) > 2 * len(repeats) + 1:
            return newest.write
        for repeat in repeats:
            with state.in_place():
                later = repeat()
            if later is None:
                return _culprit(state, repeat) or newest.write
            pending.append(state.followed_by(later))
    return None


def _culprit(state: Leftovers, repeat: Callable[[], Leftovers | None]) -> Write | None:
    """The first write whose leftovers change the trace on their own."""
    writes = list(dict.fromkeys(each.write for each in state.by_slot.values()))
    for write in writes[:8] if len(writes) > 1 else ():
        with Leftovers({key: each for key, each in state.by_slot.items() if each.write == write}).in_place():
            if repeat() is None:
                return write
    return None
