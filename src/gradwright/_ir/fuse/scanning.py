"""Reads a counted loop as work on slices and states, for `stages.py` to arrange.

What is the same in every trip is computed once, before the loop.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..counting import count_of
from ..derive.trips import State, Trips, add_plain_loop
from ..effects import has_effect, is_random
from ..facts import asks_metadata
from ..graph import Aten, Block, Call, Guard, If, Kind, Loop, Node, Prim, Value, used_in, uses, values_in, walk
from ..passes.aliases import overwritten_by
from ..passes.linearity import Nonlinear, gradient_degrees
from ..typed.builder import Untyped, is_tensor, key_of
from ..typed.operators import DTYPES, aten, with_defaults
from .memory import shared
from .specialise import Specialiser
from .stages import Stages

# A tensor, a dimension, and the index of the first trip.
_Place = tuple[Value, int, Any]
_DRAWING = ("dropout", "rand", "randn", "rand_like", "randn_like")
# These treat each item of a batch on its own, and take one whose rank is 2 more than the number in their name.
_PER_ITEM = tuple(
    f"{name}{rank}d"
    for name in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
    for rank in (1, 2, 3)
)


def side_taken(s: Specialiser, node: If) -> Block:
    """The side of the example, under a guard."""
    return node.then if s.typed.as_in_example(s.arg(node.args[0]), node.text) else node.orelse


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Untyped(otherwise)


def _count(s: Specialiser, end: Any, start: Any) -> Any:
    return s.arg(end) if start == 0 else s.typed.number("sub", s.arg(end), start, kind=Kind.INT)


def trip_count(s: Specialiser, loop: Loop) -> Any:
    """None if the loop doesn't count its trips."""
    count = count_of(loop)
    return None if count is None else _count(s, count.stop, s.arg(loop.args[count.position]))


def _check_call(node: Call) -> None:
    """Its gradients are summed in another grouping than eager's, and some are zeros where eager has none."""
    _require(not (is_random(node) or overwritten_by(node)), f"{node.programs[0].name} has an effect")
    try:
        for program in node.programs:
            gradient_degrees(program)
    except Nonlinear:
        raise Untyped(f"the backward of {node.programs[0].name} isn't linear") from None


class Scanning:
    """Any method may raise `Untyped`, after which the caller takes back all that was added."""

    def __init__(self, s: Specialiser, loop: Loop, args: tuple[Any, ...]) -> None:
        self.s, self.typed, self.loop, self.args = s, s.typed, loop, args
        self.firsts = dict(zip(loop.body.params, args, strict=True))
        self.nexts = dict(zip(loop.body.params, loop.body.results, strict=True))
        self.read = set(used_in(replace(loop.body, results=[]))) | set(values_in(loop.body.results))
        self.read_later = set(used_in(s.root))
        if (count := count_of(loop)) is None:
            raise Untyped("the loop doesn't count its trips")
        self.test, self.counter = count.test, loop.body.params[count.position]
        self.count = _count(s, count.stop, self.firsts[self.counter])
        self.typed.assume(args[0], "a loop runs")
        self.typed.assume(self.typed.number("gt", self.count, 1), "a loop has several trips")

    def run(self) -> None:
        s, typed = self.s, self.typed
        states = [param for param in self.loop.body.params if is_tensor(param) and param in self.read]
        active = {param for param in states if self.firsts[param] in s.active}
        while True:
            self._read_body(states, active)
            if active.issuperset(grown := [param for param in states if s.arg(self.nexts[param]) in s.active]):
                break
            active.update(grown)
        typed.where = self.loop.location
        _require(active.issubset(grown), "a state needs a gradient at first only")
        for param in states:
            new, following = s.arg(param), self._made(s.arg(self.nexts[param]))
            _require(new.dtype is following.dtype, "a state changes its dtype")
            typed.same_dims(typed.shape(new), typed.shape(following))
            self.trips.states.append(State(new, self.firsts[param], following))
        self._finish()

    def _read_body(self, states: list[Value], active: set[Value]) -> None:
        s, self.trips = self.s, Trips(self.count)
        # By the trace's values: how far each number is ahead of the trip's, and what each list has gained.
        self.offsets: dict[Value, Any] = {self.counter: self.firsts[self.counter]}
        self.lists: dict[Value, tuple[Value, tuple[Value, ...]]] = {}
        # The slices of a tensor that the loop fills, and what goes there.
        self.places: dict[Value, tuple[Value, _Place]] = {}
        self.stores: list[tuple[Value, _Place, Value]] = []
        self.varying: set[Value] = set()
        # The loop that draws the random numbers, and its stacks.
        self.draws, self.drawn = Trips(self.count), list[Value]()
        for param in self.loop.body.params[1:]:
            if param in states:
                _require(not s.memory.is_volatile(param, self.loop), "a state is overwritten")
                s.renamed[param] = self.typed.like(self.firsts[param])
                s.note_flags([s.renamed[param]], param in active, not s.grad_enabled)
                self.varying.add(s.renamed[param])
            elif param.kind is Kind.TENSORS:
                self.lists[param] = param, ()
            elif param is not self.counter:
                _require(param not in self.read, "a number changes from trip to trip")
        self._nodes(self.loop.body.nodes)

    def _varies(self, arg: Any) -> bool:
        return not self.varying.isdisjoint(values_in(self.s.arg(arg)))

    def _nodes(self, nodes: Sequence[Node]) -> None:
        s = self.s
        for node in nodes:
            self.typed.where, read = node.location, set(values_in(node.args))
            if node is self.test:
                continue
            if not read.isdisjoint(self.offsets):
                self._on_counter(node)
            elif not (read.isdisjoint(self.lists) and read.isdisjoint(self.places)):
                self._collect(node)
            elif isinstance(node, If):
                side = side_taken(s, node)
                self._nodes(side.nodes)
                for result, value in zip(node.results, side.results, strict=True):
                    _require(value not in self.offsets and value not in self.places, "a branch picks an index")
                    self.lists.update({result: self.lists[value]} if value in self.lists else {})
                    s.renamed[result] = s.arg(value)
            else:
                _require(self.test.results[0] not in read, "the loop looks at its own test")
                self._compute(node)

    def _compute(self, node: Node) -> None:
        s, body = self.s, self.trips.nodes
        if isinstance(node, Aten) and is_random(node):
            return self._draw(node)
        if isinstance(node, Call):
            _check_call(node)
        else:
            _require(
                isinstance(node, Guard) or not has_effect(node), f"{getattr(node, 'name', 'a loop')} has an effect"
            )
        if not self._varies(list(uses(node))):
            is_harmless = asks_metadata(node) or (isinstance(node, Aten) and shared(node))
            _require(not node.blocks and (is_harmless or not s.is_volatile(node)), "the loop overwrites what it reads")
            return s.node(node)
        count = len(body)
        if isinstance(node, Aten) and node.name in (*_PER_ITEM, "linear", "matmul", "mm"):
            _require(not (self._varies(node.args[1:]) or s.is_volatile(node)), "a layer's weight changes in the loop")
            _require(s.has_callers_mode(node), "a layer runs with gradients off")
            s.renamed[node.results[0]] = (self._per_item if node.name in _PER_ITEM else self._linear)(node)
        else:
            with s.strictly(body):
                s.node(node)
        self.varying.update(value for each in body[count:] for value in each.results)

    def _draw(self, node: Aten) -> None:
        """Random numbers that depend on nothing but shapes are drawn before the loop, in the same order."""
        s, typed, (tensor, *rest) = self.s, self.typed, self.s.arg(node.args)
        _require(node.name in _DRAWING and not s.is_volatile(node), f"{node.name} draws in the loop")
        dims, dtype = typed.shape(tensor) if is_tensor(tensor) else tensor, node.results[0].dtype
        _require(isinstance(dims, tuple) and dtype in DTYPES, f"{node.name} draws in the loop")
        given = s.op(aten.ones.default, dims, tensor.dtype, None, s.typed.device) if is_tensor(tensor) else dims
        item = typed.tensor(dtype, tuple(map(typed.size, dims)))
        self.draws.nodes.append(replace(node, args=(given, *rest), results=[item], grad_mode=None, region=None))
        self.draws.items.append(item)
        self.drawn.append(self.draws.stack_like(typed, item))
        s.inert.add(self.drawn[-1])
        drawn = self._slice(self.drawn[-1])
        if node.name == "dropout":
            with s.strictly(self.trips.nodes):
                drawn = s.op(aten.mul.Tensor, tensor, drawn, grad_mode=node.grad_mode)
            self.varying.add(drawn)
        s.renamed[node.results[0]] = drawn

    def _linear(self, node: Aten) -> Value:
        tensor, weight, *bias = self.s.arg(node.args)
        _require(len(self.typed.shape(weight)) == 2, "a product has an unusual weight")
        weight = weight if node.name == "linear" else self.s.moved(weight, 0, 1)
        with self.s.strictly(self.trips.nodes):
            return self.s.op(aten.linear.default, tensor, weight, *bias)

    def _per_item(self, node: Aten) -> Value:
        """Its result's sizes are found by running it on one item."""
        s, typed, (tensor, *rest), pattern = self.s, self.typed, self.s.arg(node.args), node.results[0]
        batch, *dims = typed.shape(tensor)
        _require(len(dims) == int(node.name[-2]) + 1, f"{node.name} gets no batch")
        item = s.op(aten.zeros.default, (1, *dims), tensor.dtype, None, typed.device)
        trial = replace(
            node, args=(item, *rest), results=[replace(pattern, shape=(1, *pattern.shape[1:]))], grad_mode=False
        )
        dims = list(typed.shape(*s.add_plain(trial))[1:])
        with typed.diverted(self.trips.nodes):
            (result,) = s.add_plain(replace(node, args=(tensor, *rest)))
        typed.dims[result], result.shape = (batch, *dims), typed.example((batch, *dims))
        return result

    def _on_counter(self, node: Node) -> None:
        s, name, args = self.s, getattr(node, "name", ""), self.s.arg(node.args)
        (counter, *others) = [arg for arg in node.args if arg in self.offsets] or [None]
        _require(counter is not None and not others, "the loop computes with its index")
        offset, position = self.offsets[counter], node.args.index(counter)
        if isinstance(node, Prim) and (name == "add" or (name == "sub" and position == 0)):
            self.offsets[node.results[0]] = self.typed.number(name, offset, args[1 - position])
        elif name == "mul" and isinstance(node, Prim) and key_of(args[1 - position]) == key_of(1):
            self.offsets[node.results[0]] = offset
        elif name == "get" and args[0] in s.rows:
            s.renamed[node.results[0]] = self._slice(self._window(s.rows[args[0]], 0, offset))
        else:
            is_slice = (
                name == "select" and position == 2 and isinstance(args[1], int) and not self._varies(node.args[0])
            )
            _require(is_slice and s.has_callers_mode(node), "the loop computes with its index")
            if s.is_volatile(node):
                self.places[node.results[0]] = node.args[0], (args[0], args[1], offset)
            else:
                s.renamed[node.results[0]] = self._slice(self._window(args[0], args[1], offset))

    def _window(self, tensor: Value, dim: int, offset: Any) -> Value:
        """The slices that the trips take, along the first dimension."""
        typed, dims = self.typed, list(self.typed.shape(tensor))
        if typed.hint(offset) == 0 and typed.hint(dims[dim]) == typed.hint(self.count):
            typed.as_in_example(offset, "the first index")
            typed.same(dims[dim], self.count)
        else:
            typed.assume(typed.number("ge", offset, 0), "an index isn't negative")
            dims[dim] = self.count
            narrow = Aten(
                (tensor, dim, offset, self.count),
                [typed.tensor(tensor.dtype, tuple(dims))],
                typed.where,
                aten.narrow.default,
            )
            (tensor,) = self.s.add_plain(narrow, is_written=True)
            typed.dims[tensor] = tuple(dims)
        return self.s.moved(tensor, dim, 0)

    def _slice(self, tensor: Value) -> Value:
        view = next((view for view, whole in self.trips.slices.items() if whole is tensor), None)
        if view is None:
            view = self.typed.tensor(tensor.dtype, self.typed.shape(tensor)[1:], tensor.name)
            self.s.note_flags([view], tensor in self.s.active, tensor in self.s.inert)
            self.trips.slices[view] = tensor
            self.varying.add(view)
        return view

    def _collect(self, node: Node) -> None:
        """An item is appended to a list, or copied into a slice."""
        s, name, given = self.s, getattr(node, "name", ""), self.s.arg(node.args[1:2])
        if name == "concat" and node.args[0] in self.lists and isinstance(given[0], tuple):
            param, items = self.lists[node.args[0]]
            self.lists[node.results[0]] = param, items + given[0]
            return
        is_store = name == "copy_" and node.args[0] in self.places and node.args[1] not in self.places
        _require(is_store and not s.memory.is_volatile(node.args[1], node), "the loop reads what it has collected")
        _require(s.has_callers_mode(node), "a slice is filled with gradients off")
        old, place = self.places[node.args[0]]
        _require(
            not s.memory.is_given(old) and not s.memory.aliases.overlap(old, [each[0] for each in self.stores]),
            "a tensor is filled twice",
        )
        self.stores.append((old, place, given[0]))

    def _made(self, value: Value) -> Value:
        """`value` as something that a trip computes."""
        _require(is_tensor(value) and value in self.varying, "a trip hands on what it hasn't computed")
        if any(value in node.results for node in self.trips.nodes):
            return value
        with self.s.strictly(self.trips.nodes):
            copy = self.s.simplified(
                Aten(
                    with_defaults(aten.clone.default, (value,)), [replace(value)], self.typed.where, aten.clone.default
                ),
                True,
            )
        self.varying.add(copy)
        return copy

    def _finish(self) -> None:
        s, typed, loop = self.s, self.typed, self.loop
        lasts: dict[Value, Value] = {}
        lists: dict[Value, tuple[tuple[Value, ...], Value]] = {}
        for param, result in zip(loop.body.params, loop.results, strict=True):
            following = self.nexts[param]
            if result not in self.read_later:
                continue
            if following in self.offsets:
                s.renamed[result] = typed.number("add", self.offsets[following], typed.number("sub", self.count, 1))
            elif param.kind is Kind.TENSORS:
                start, items = self.lists.get(following, (None, ()))
                _require(
                    start is param and len(items) == 1 and isinstance(self.firsts[param], tuple),
                    "a list grows unevenly",
                )
                _require(
                    items[0] in self.varying and self._is_only_read(result), "the items of a list are used one by one"
                )
                lists[result] = self.firsts[param], items[0]
            elif self._varies(following):
                _require(is_tensor(following) and not s.memory.is_volatile(result, loop), "a state is overwritten")
                lasts[result] = s.arg(following)
                _require(
                    any(lasts[result] in node.results for node in self.trips.nodes) or s.memory.is_private(result),
                    "a slice is kept",
                )
                lasts[result] = self._made(lasts[result])
            else:
                _require(
                    following is not self.test.results[0] and following not in self.places, "the loop's test is kept"
                )
                _require(
                    not (s.arg(following) in s.active and s.memory.is_exposed(result)), "a constant of the loop is kept"
                )
                s.renamed[result] = s.arg(following)
        kept = [
            self.nexts[p]
            for p, r in zip(loop.body.params, loop.results, strict=True)
            if r in lasts and s.memory.is_exposed(r)
        ]
        pairs = itertools.combinations(set(kept), 2)
        _require(not any(s.memory.aliases.overlap(a, [b]) for a, b in pairs), "two results share their memory")
        _require(all(item in self.varying for _, _, item in self.stores), "a slice is filled with a constant")
        self.trips.items = [*(item for _, item in lists.values()), *(item for _, _, item in self.stores)]
        if self.drawn:
            add_plain_loop(typed, self.draws, self.drawn)
        stages = Stages(s, self.trips, list(lasts.values()))
        s.renamed.update({result: stages.lasts[value] for result, value in lasts.items()})
        for result, (earlier, item) in lists.items():
            s.renamed[result] = self._listed(earlier, stages.stacks[item])
        for _, place, item in self.stores:
            window = self._window(*place)
            typed.same_dims(typed.shape(window), typed.shape(stages.stacks[item]))
            s.add_plain(Aten((window, stages.stacks[item], False), [], loop.location, aten.copy_.default))

    def _is_only_read(self, items: Value) -> bool:
        users = [node for node in walk(self.s.root) if items in values_in(node.args)]
        is_joined = items not in values_in(
            [b.results for n in walk(self.s.root) for b in n.blocks] + self.s.root.results
        )
        is_joined &= all(getattr(node, "name", "") in ("stack", "cat", "length") for node in users)
        return not self.s.memory.is_written(items) and (is_joined or not self.s.memory.is_exposed(items))

    def _listed(self, earlier: tuple[Value, ...], stack: Value) -> Value:
        s, typed = self.s, self.typed
        if earlier:
            count, *dims = typed.shape(stack)
            for item in earlier:
                _require(item.dtype is stack.dtype, "a list has several dtypes")
                typed.same_dims(typed.shape(item), tuple(dims))
            parts = *(s.op(aten.unsqueeze.default, item, 0) for item in earlier), stack
            whole = (typed.number("add", count, len(earlier)), *dims)
            (stack,) = s.add_plain(Aten((parts, 0), [typed.tensor(stack.dtype, whole)], typed.where, aten.cat.default))
            typed.dims[stack] = whole
        (items,) = s.add_plain(Aten((stack, 0), [Value(Kind.TENSORS)], typed.where, aten.unbind.int))
        s.rows[items] = stack
        return items
