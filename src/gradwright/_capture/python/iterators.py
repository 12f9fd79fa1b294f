"""Keeps track of iterators, whose position is state that staging can neither see nor roll back."""

import contextlib
import gc
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._findings import codes
from ..policy import Fork
from ..recorder import Recorder, Scope
from ..sequences import SymIter
from ..world import World

Consumer = Callable[[Any], None]
_TUPLE_ITERATOR = type(iter(()))


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


@dataclass(eq=False)
class Tracked:
    """A real iterator. Until it is first advanced, it may have other ways to give its items, which can be staged."""

    iterator: Any
    # Where it was made, or last advanced.
    scope: Scope
    # Its items by their index, if their number is symbolic, and the iterators that this uses up.
    indexed: SymIter | None = None
    sources: list["Tracked"] = field(default_factory=list)
    # For a generator: its source, and a way to run it to the end while a consumer takes each item in turn.
    origin: Fork | None = None
    push: Callable[[Consumer], None] | None = None
    started: bool = False
    # The site that took its items in one of those ways, and so left the real iterator behind.
    taken_by: Fork | None = None

    def with_sources(self) -> list["Tracked"]:
        return [self, *(inner for source in self.sources for inner in source.with_sources())]


class Iterators:
    """An iterator that isn't tracked was made, and last advanced, outside all staged code."""

    def __init__(self, recorder: Recorder, world: World) -> None:
        self.recorder, self.world = recorder, world
        self._tracked: dict[int, Tracked] = {}
        self._continued: set[Scope] = set()

    def get(self, value: Any) -> Tracked | None:
        return self._tracked.get(id(value))

    def track(self, iterator: Any) -> Tracked:
        self._tracked[id(iterator)] = Tracked(iterator, self.recorder.scopes[-1])
        return self._tracked[id(iterator)]

    def index(self, iterator: Any, indexed: SymIter, sources: Sequence[Any]) -> Any:
        """Note that `iterator`, which draws from the iterables in `sources`, gives the items of `indexed`."""
        tracked = self.get(iterator) or self.track(iterator)
        tracked.indexed, tracked.sources = indexed, [known for source in sources if (known := self.get(source))]
        return iterator

    def made(self, iterator: Any) -> None:
        """Python has just made `iterator`. Holding on to it needlessly would put off a generator's `finally`."""
        if len(self.recorder.scopes) > 1 and self.get(iterator) is None:
            self.track(iterator)

    def indexed(self, value: Any) -> SymIter | None:
        tracked = self.get(value)
        parts = tracked.with_sources() if tracked else []
        is_whole = len(set(parts)) == len(parts) and not any(part.started for part in parts)
        return tracked.indexed if tracked and is_whole else None

    def take(self, iterator: Any, fork: Fork) -> None:
        """The loop at `fork` is about to run over `indexed(iterator)`."""
        for part in self._tracked[id(iterator)].with_sources():
            self._move(part)
            part.taken_by = fork

    def pushable(self, value: Any) -> Tracked | None:
        tracked = self.get(value)
        if tracked is None or tracked.origin is None or tracked.started:
            return None
        return None if self.recorder.policy.is_frozen(tracked.origin) else tracked

    def push(self, tracked: Tracked, consume: Consumer) -> None:
        assert tracked.push is not None
        self._move(tracked)
        tracked.taken_by = tracked.origin
        tracked.push(consume)
        tracked.iterator.close()
        tracked.taken_by = None

    def advance(self, iterator: Any) -> None:
        """Called before `iterator` may be advanced, and with it those that it draws from."""
        is_staged = len(self.recorder.scopes) > 1
        for part in self._drawn_from(iterator):
            if part in self.world.snapshot:
                message = "this iterator is Python state that outlives the call, and is changed here"
                raise self.recorder.stop(codes.SIDE_EFFECT, message)
            tracked = self.get(part)
            if tracked is None and is_staged:
                tracked = self.track(part)
                if part is iterator:
                    tracked.scope = self.recorder.scopes[0]
            if tracked is not None:
                self._move(tracked)

    def _drawn_from(self, iterator: Any) -> list[Any]:
        found, pending = {}, [iterator]
        while pending:
            value = pending.pop()
            if type(value) is tuple:
                pending += filter(is_iterator, value)
            elif is_iterator(value) and id(value) not in found:
                found[id(value)] = value
                # A generator may only be holding an iterator, and an item of a tuple is not drawn from.
                if type(value) not in (types.GeneratorType, _TUPLE_ITERATOR):
                    pending += gc.get_referents(value)
        return list(found.values())

    def _move(self, tracked: Tracked) -> None:
        policy, scopes, last = self.recorder.policy, self.recorder.scopes, tracked.scope
        if tracked.taken_by is not None:
            raise policy.give_up(tracked.taken_by, entirely=True)
        if last in scopes:
            # Each iteration would find it at another position.
            for scope in scopes[scopes.index(last) + 1 :]:
                if scope.fork is not None and scope.fork.is_loop:
                    raise policy.give_up(scope.fork, entirely=True)
        elif last.fork is None:
            message = "backward advances an iterator that forward made, so that a second backward would differ"
            raise self.recorder.stop(codes.SIDE_EFFECT, message, "Keep a list on ctx.")
        elif last not in self._continued:
            # Its position depends on the way through that branch.
            raise policy.give_up(last.fork, entirely=True)
        tracked.scope, tracked.started = scopes[-1], True

    @contextlib.contextmanager
    def in_a_row(self) -> Iterator[Callable[[], None]]:
        """For branches of which each runs only if the one before did. The first thing in each is to call the result."""
        before = set(self._continued)
        try:
            yield lambda: self._continued.add(self.recorder.scopes[-1])
        finally:
            self._continued = before
