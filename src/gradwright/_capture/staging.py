"""Records a branch or loop on a symbolic value as an `If` or `Loop` node.

Each body runs once on the example. A snapshot shows which variables, attributes and list items it changed; those
become the node's results. What can't be expressed that way ends in `Policy.give_up`, and so in a guard.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._findings import codes
from .._ir.graph import Block, Depends, If, Kind, Loop, Value, guards, values_in
from .._ir.primitives import fits as fits_64_bits
from .._objects.state import MISSING, Slot, Snapshot
from .._objects.trees import is_sequence, is_table, rebuild
from .errors import facts_of
from .policy import Fork, Outdated, Restart
from .recorder import Recorder, Scope
from .sequences import SymSeq
from .symbols import NAMELESS, Maybe, Poison, Sym, convert, negate, number_kind

_MAX_ROUNDS = 8


class _Unmergeable(Exception):
    pass


def _kind(value: Any) -> Kind | None:
    if type(value) is Sym or type(value) is SymSeq:
        return value.value.kind
    if isinstance(value, torch.Tensor):
        return Kind.TENSOR
    if type(value) is int and not fits_64_bits(value):
        return None
    return Kind.DTYPE if isinstance(value, torch.dtype) else number_kind(value)


def _same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and type(a) in (int, float, bool, str, torch.device)
    return a is b or (plain and repr(a) == repr(b))


def _same_structure(a: Any, b: Any) -> bool:
    if is_table(a) and type(b) is type(a):
        return list(a) == list(b)
    return is_sequence(a) and is_sequence(b) and (type(a) is list) == (type(b) is list) and len(a) == len(b)


def _combine(a: Any, b: Any, leaf: Callable[[Any, Any], Any]) -> Any:
    """Apply `leaf` to the matching leaves of two trees."""
    if not _same_structure(a, b):
        return leaf(a, b)
    if is_table(a):
        return type(a)((key, _combine(a[key], b[key], leaf)) for key in a)
    return rebuild(a, [_combine(x, y, leaf) for x, y in zip(a, b, strict=True)])


def _holds_one_value(slot: Slot) -> bool:
    return slot.key is not MISSING or isinstance(slot.container, types.CellType)


@dataclass
class _Arm:
    scope: Scope
    result: Any
    # By slot: the slot, its value before, and its value after.
    changes: dict[Any, tuple[Slot, Any, Any]]
    before: Snapshot


class Stager:
    """Turns the branches and loops of one recording into nodes.

    `snapshot` covers all that staged code could assign to. `list_origins` says which expression made a list.
    """

    def __init__(self, recorder: Recorder, snapshot: Callable[[], Snapshot]) -> None:
        self.recorder, self.snapshot = recorder, snapshot
        self.list_origins: dict[int, tuple[list[Any], object]] = {}
        # One for each branch or loop that is being recorded.
        self._open: list[Snapshot] = []

    def watch(self, container: Any) -> None:
        """`container`, which no snapshot covers, is about to change for the first time."""
        for snapshot in self._open:
            snapshot.add_shallow(container)

    def _record(self, scope: Scope, body: Callable[[], Any], *, speculative: bool) -> _Arm:
        """Run `body` inside `scope`, then put the Python state back."""
        before = self.snapshot()
        self._open.append(before)
        try:
            with self.recorder.inside(scope, speculative=speculative):
                result = body()
            return _Arm(
                scope, result, {slot.identity: (slot, old, slot.read()) for slot, old in before.changes()}, before
            )
        finally:
            self._open.pop().restore()

    def _resized(self, slot: Slot, fork: Fork) -> Restart:
        """A container changed its length in staged code. A list of tensors can do that, if we know in advance."""
        _, origin = self.list_origins.get(id(slot.container), (None, None))
        if origin is None or origin in self.recorder.policy.growing_lists:
            return self.recorder.policy.give_up(fork, entirely=True)
        self.recorder.policy.growing_lists[origin] = True
        return Restart()

    def branch(self, fork: Fork, condition: Sym, then: Callable[[], Any], orelse: Callable[[], Any]) -> Any:
        """Record both sides, and return their merged results. If the side not taken fails, guard against it."""
        recorder, taken = self.recorder, bool(condition.example)
        scope, count = recorder.branch_scope(fork, condition, not taken), len(recorder.findings)
        failure: BaseException | None = None
        try:
            other = self._record(scope, orelse if taken else then, speculative=True)
        except (Restart, Outdated, KeyboardInterrupt):
            raise
        except BaseException as error:
            failure = error
        if failure is not None or len(recorder.findings) > count:
            # A hook is refused even where it is idle: a guard would fail just when the hook is needed.
            recorder.findings[count:] = [f for f in recorder.findings[count:] if f.code == codes.HOOK.number]
            is_raised = failure is not None and facts_of(failure).by_statement
            if is_raised and not guards(scope.block):
                recorder.guard(
                    condition if taken else negate(condition),
                    f"the code raises {type(failure).__name__}",
                    mirrors_raise=True,
                )
            else:
                condition.concrete()
            return then() if taken else orelse()
        try:
            own = self._record(
                recorder.branch_scope(fork, condition, taken), then if taken else orelse, speculative=False
            )
        except Exception:
            if recorder.speculating or recorder.findings:
                raise
            raise recorder.policy.give_up(fork) from None
        return _Merge(self, fork, condition, own, other).finish()

    def loop(self, fork: Fork, condition: Any, step: Callable[[], Any]) -> None:
        """Record `while condition: condition = step()`."""
        recorder = self.recorder
        # By slot: the slot, and whether it keeps its type from one iteration to the next.
        carried: dict[Any, tuple[Slot, bool]] = {}
        for _ in range(_MAX_ROUNDS):
            attempt = _Iteration(self, fork, carried)
            try:
                arm = self._record(attempt.scope, lambda a=attempt: a.run(step), speculative=True)  # type: ignore[misc]
            except Exception:
                if recorder.findings:
                    raise
                raise recorder.policy.give_up(fork) from None
            settled = not attempt.retyped
            carried.update({key: (carried[key][0], False) for key in attempt.retyped})
            for key, (slot, old, new) in arm.changes.items():
                if key not in carried:
                    settled = False
                    carried[key] = slot, _can_carry(old, new) and not (type(new) in (list, dict) and new in arm.before)
            for slot, fits in carried.values():
                if not fits and not _holds_one_value(slot):
                    raise self._resized(slot, fork)
            if settled:
                attempt.finish(condition)
                return
        raise recorder.policy.give_up(fork, entirely=True)


def _can_carry(old: Any, new: Any) -> bool:
    def check(a: Any, b: Any) -> None:
        if not _same(a, b) and (_kind(a) is None or _kind(a) is not _kind(b)):
            raise _Unmergeable

    try:
        _combine(old, new, lambda a, b: check(a, b) or a)  # type: ignore[func-returns-value]
    except _Unmergeable:
        return False
    return True


class _Iteration:
    """One recording of a loop's body, with a parameter for each leaf of the slots known to change."""

    def __init__(self, stager: Stager, fork: Fork, carried: dict[Any, tuple[Slot, bool]]) -> None:
        self.recorder, self.fork, self.carried = stager.recorder, fork, dict(carried)
        self.scope = Scope(Block(), fork)
        self.first: list[Any] = []
        self.retyped: list[Any] = []

    def _parameter(self, leaf: Any, _: Any) -> Any:
        kind = _kind(leaf)
        if kind is None:
            return leaf
        self.first.append(leaf)
        value = Value(kind, Depends.SIZES if kind is Kind.TENSOR else Depends.DATA)
        value.name = getattr(self.recorder.arg(leaf), "name", "")
        return self.recorder.parameter(value, self.recorder.example(leaf), self.scope)

    def run(self, step: Callable[[], Any]) -> None:
        recorder, block = self.recorder, self.scope.block
        recorder.parameter(Value(Kind.BOOL, Depends.DATA, "running"), True, self.scope)
        entry = {}
        for key, (slot, fits) in self.carried.items():
            entry[key] = _combine(slot.read(), slot.read(), self._parameter) if fits else Poison(recorder, self.fork)
            # The body may change a list in place, so it gets a copy.
            slot.write(_combine(entry[key], entry[key], lambda a, _: a))
        block.results.append(recorder.arg(step()))

        def result(old: Any, new: Any) -> Any:
            if _kind(old) is not None:
                block.results.append(recorder.arg(new))
            return old

        for key, (slot, fits) in self.carried.items():
            if fits and _can_carry(entry[key], slot.read()):
                _combine(entry[key], slot.read(), result)
            elif fits:
                self.retyped.append(key)

    def finish(self, condition: Any) -> None:
        recorder, body = self.recorder, self.scope.block
        results = [Value(param.kind, param.depends, param.name) for param in body.params]
        node = Loop(recorder.arg([condition, *self.first]), results, recorder.locate(), body)
        try:
            examples = recorder.run(node)
        except Exception:
            # Such as a guard that holds in the first iteration only.
            if recorder.speculating or recorder.findings:
                raise
            raise recorder.policy.give_up(self.fork) from None
        node.grad_mode = None
        holders = iter([recorder.define(value, example) for value, example in zip(results, examples, strict=True)][1:])
        for slot, fits in self.carried.values():
            after = Poison(recorder, self.fork)
            if fits:
                after = _combine(slot.read(), slot.read(), lambda a, _: a if _kind(a) is None else next(holders))
            slot.write(after)


class _Merge:
    """Builds the `If` node from the side that the example takes (`own`) and the other."""

    def __init__(self, stager: Stager, fork: Fork, condition: Sym, own: _Arm, other: _Arm) -> None:
        self.stager, self.recorder, self.fork = stager, stager.recorder, fork
        self.own, self.other = own, other
        blocks = [own.scope.block, other.scope.block][:: 1 if condition.example else -1]
        self.node = If((self.recorder.arg(condition),), [], self.recorder.locate(), blocks[0], blocks[1])
        if NAMELESS not in condition.text:
            self.node.text = condition.text
        # Two variables that hold one object on both sides must still do so afterwards.
        self.merged: dict[tuple[int, int], Any] = {}
        self.alive: list[Any] = []

    def finish(self) -> Any:
        recorder = self.recorder
        for key, (slot, old, _) in {**self.own.changes, **self.other.changes}.items():
            a, b = (arm.changes[key][2] if key in arm.changes else old for arm in (self.own, self.other))
            try:
                slot.write(self.merge(a, b))
            except _Unmergeable:
                if not _holds_one_value(slot):
                    raise self.stager._resized(slot, self.fork) from None
                slot.write(Poison(recorder, self.fork))
        try:
            result = self.merge(self.own.result, self.other.result)
        except _Unmergeable:
            raise recorder.policy.give_up(self.fork) from None
        recorder.append(self.node)
        return result

    def merge(self, a: Any, b: Any) -> Any:
        if _same(a, b) and type(a) is not torch.device:
            return a
        key = id(a), id(b)
        if key not in self.merged:
            self.alive += [a, b]
            if any(type(side) in (list, dict) and side in self.own.before for side in (a, b)):
                # A merged copy would not see what is done to it under its other name.
                raise _Unmergeable
            if is_table(a) and _same_structure(a, b):
                self.merged[key] = {name: self.merge(a[name], b[name]) for name in a}
            elif _same_structure(a, b):
                self.merged[key] = rebuild(a, [self.merge(x, y) for x, y in zip(a, b, strict=True)])
            else:
                self.merged[key] = self.leaf(a, b)
        return self.merged[key]

    def leaf(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if all(x is None or type(x) is Maybe or _kind(x) is Kind.TENSOR for x in (a, b)):
            present = [
                arm.scope.decided.get(x.present.value, x.present) if type(x) is Maybe else x is not None
                for arm, x in ((self.own, a), (self.other, b))
            ]
            pairs = zip((a, b), present, strict=True)
            tensors = [None if flag is False else x.tensor if type(x) is Maybe else x for x, flag in pairs]
            if tensors[0] is None and tensors[1] is None:
                return None
            return self.recorder.optional(self.result(Kind.TENSOR, *tensors), self.merge(*present))
        kinds = {_kind(a), _kind(b)}
        kind = Kind.FLOAT if kinds == {Kind.INT, Kind.FLOAT} else kinds.pop() if len(kinds) == 1 else None
        if kind is None:
            raise _Unmergeable
        merged = self.result(kind, a, b)
        if len(kinds) == 2:
            self.recorder.int_or_float.add(merged.value)
        return merged

    def result(self, kind: Kind, a: Any, b: Any) -> Any:
        recorder, args, examples = self.recorder, [], []
        for arm, holder in ((self.own, a), (self.other, b)):
            with recorder.inside(arm.scope):
                if holder is not None:
                    examples.append(recorder.example(convert(holder, kind) if kind is Kind.FLOAT else holder))
                holder = recorder.prim("absent") if holder is None else holder
                args.append(recorder.arg(convert(holder, kind) if kind is Kind.FLOAT else holder))
            arm.scope.block.results.append(args[-1])
        sources = list(values_in(args))
        depends = [value.depends for value in (sources if kind is Kind.TENSOR else [*sources, self.node.args[0]])]
        name = next((value.name for value in sources if value.name), "")
        self.node.results.append(Value(kind, max(depends), name))
        return recorder.define(self.node.results[-1], examples[0], name)
