"""Branches and loops in an exported graph.

| The condition depends on | No gradient passes through | A gradient does |
|---|---|---|
| Sizes, in a branch | As in the example, guarded | The same |
| Sizes, in a loop | `while_loop` | Unrolled, guarded |
| Values, in a branch | `cond` | Both sides run, and `where` picks |
| Values, in a loop | `while_loop` | Refused |

The derivatives of `cond` and `while_loop` are traced anew at each call, and differ from eager's. A loop with a gradient
stays a loop only if it has been made a native operator before it gets here.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ...._findings.errors import GradwrightError
from ...._findings.finding import Location
from ...._ir.effects import is_random, written
from ...._ir.facts import is_elementwise, name_of
from ...._ir.graph import Aten, Block, Call, Depends, If, Kind, Loop, Node, Prim, Value, free_values, values_in, walk
from ...._ir.passes.aliases import Aliases
from ...._objects.trees import leaves
from ...._torch_private import tracing as private
from . import sized
from .attempts import Retry, unexportable
from .counting import Rows, appended_by, count_of, without_appends
from .draws import WITH_DRAWS, SharedDraws
from .flow import NEVER, Flow
from .gradients import without_gradient
from .memory import Cell, Content, Ref, parts_of
from .numbers import Held, compute, hold, is_symbolic
from .tensors import LOOKUPS

if TYPE_CHECKING:
    from .replayer import Replayer

# The most tensor operations that one loop may unroll into. Exporting that many takes minutes.
MAX_UNROLLED = 20_000
# These raise on some values, so they can't run on the side that eager doesn't take.
_PARTIAL: tuple[str, ...] = ("index", "scatter", "take", "put", "embedding", "one_hot", "masked_scatter")
_PARTIAL += ("nll_loss", "cross_entropy", "binary_cross_entropy", "linalg_", "cholesky", "inverse", "bincount")
_TOTAL = ("linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot", "linalg_matmul", "linalg_multi_dot")


@dataclass(frozen=True)
class SideWithoutGradient:
    """A side of a branch on which eager gives no gradient to the sources in `missed`, and the graph gives zeros."""

    taken: Held
    missed: int
    location: Location


def _inner_nodes(node: Node) -> list[Node]:
    return [inner for block in node.blocks for inner in walk(block)]


def _is_shared(replayer: Replayer, node: Node) -> bool:
    """A result gets memory of its own. That shows if eager's has another name too, and one of them is overwritten."""
    root, nodes = replayer.root, list(walk(replayer.root))
    inside = _inner_nodes(node)
    start = nodes.index(node) + 1
    later = nodes[start + len(inside) :] if isinstance(node, If) else nodes[start:]
    if any(isinstance(outer, Loop) and node in walk(outer.body) for outer in nodes[: start - 1]):
        later = nodes
    overwritten = [value for each in later for value in written(each)]
    if not overwritten:
        return False
    own = {v for each in nodes[start - 1 :] for v in (*each.results, *(p for b in each.blocks for p in b.params))}
    read = {*root.params, *values_in(root.results), *(value for each in later for value in values_in(each.args))}
    aliases = Aliases(root)
    return any(aliases.overlap(each, overwritten) and aliases.overlap(each, [*read - own]) for each in node.results)


def _check_unshared(replayer: Replayer, node: Node) -> None:
    if _is_shared(replayer, node):
        raise unexportable("a tensor that it may hand on is overwritten", node.location, "Clone that tensor here.")


def _as_tensor(replayer: Replayer, node: Node, value: Any) -> torch.Tensor:
    if isinstance(value, Ref):
        return replayer.tensors(value)  # type: ignore[no-any-return]
    if not isinstance(value, Held | int | float) and not is_symbolic(value):
        raise unexportable("it changes something that is neither a tensor nor a number", node.location)
    return hold(value).tensor


def _from_tensor(replayer: Replayer, value: Value, tensor: torch.Tensor, flow: Flow) -> Any:
    return replayer.memory.new(tensor, flow) if value.kind is Kind.TENSOR else Held(tensor)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The operators for control flow want equal strides, and results that are not inputs."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _check_alike(node: Node, first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
    for a, b in zip(first, second, strict=True):
        examples = [[private.example_of(size) for size in tensor.shape] for tensor in (a, b)]
        if a.dtype is not b.dtype or examples[0] != examples[1] or a.shape != b.shape:
            raise unexportable("the shape or dtype of a tensor depends on the way through it", node.location)


class _Enclosure:
    """Traces the blocks of a node, through which no gradient passes, as graphs of their own."""

    def __init__(self, replayer: Replayer, node: Node) -> None:
        self.replayer, self.node = replayer, node
        parts = list(
            {id(part): part for part in parts_of([replayer.values[value] for value in free_values(node)])}.values()
        )
        self.cells = [part for part in parts if isinstance(part, Cell)]
        # A condition on sizes that is computed outside is decided as in the example.
        self.others: list[Any] = [part for part in parts if isinstance(part, torch.Tensor | torch.SymInt)]
        self.contents = [self.content(replayer, cell) for cell in self.cells]

    def packed(self) -> list[Any]:
        """`others`, with each size as the length of an empty tensor. Export fails on a size that turns out fixed."""
        return [torch.zeros((part, 0)) if self._is_size(part) else part for part in self.others]

    def unpacked(self, parts: Sequence[Any]) -> list[Any]:
        return [part.size(0) if self._is_size(own) else part for own, part in zip(self.others, parts, strict=True)]

    @staticmethod
    def _is_size(part: Any) -> bool:
        return isinstance(part, torch.SymInt) and private.is_certain(part >= 0)

    def content(self, replayer: Replayer, cell: Cell) -> torch.Tensor:
        tensor, flow = replayer.memory.contents[cell]
        return without_gradient(tensor) if replayer.matters(flow) else tensor

    def trace(self, block: Block, carried: Sequence[torch.Tensor] = ()) -> tuple[Any, list[Cell], list[torch.Tensor]]:
        """A graph from `carried`, `contents` and `others` to the results and contents, the cells that it overwrites,
        and the examples of what it returns."""
        replayer = self.replayer
        inner = replace(replayer, memory=replayer.memory.fork(), values=dict(replayer.values), taken=None, nested=True)
        inner.differentiable = inner.autograd_runs = False
        inner.values.update(
            {v: bool(flag) for v in free_values(self.node) if type(flag := inner.values[v]) is torch.SymBool}
        )
        with private.unrecorded():
            given = [torch.empty_like(tensor) for tensor in (*carried, *self.contents)]
        for cell, tensor in zip(self.cells, given[len(carried) :], strict=True):
            inner.memory.contents[cell] = Content(tensor, replayer.memory.contents[cell].flow)
        before, returned = inner.memory.fork(), []

        def run() -> list[torch.Tensor]:
            params = [_from_tensor(inner, v, t, NEVER) for v, t in zip(block.params, given, strict=False)]
            results = [_as_tensor(inner, self.node, result) for result in inner.block(block, params)]
            returned.extend([*results, *(inner.memory.values(cell) for cell in self.cells)])
            return returned

        graph = private.subgraph(run, [*given, *self.others])
        return graph, inner.memory.changed(before), returned

    def store(self, cells: Sequence[Cell], tensors: Sequence[torch.Tensor]) -> None:
        for cell, tensor in zip(cells, tensors, strict=True):
            old = self.replayer.memory.contents[cell]
            self.replayer.memory.contents[cell] = Content(self.replayer.keeping_gradient(old, tensor), old.flow)


def _passes_gradient(replayer: Replayer, node: Node, args: Sequence[Any]) -> bool:
    return replayer.matters(replayer.flow([*args, *(replayer.values[value] for value in free_values(node))]))


def _cond(replayer: Replayer, node: If, condition: Held) -> list[Any]:
    enclosure, count = _Enclosure(replayer, node), len(node.results)
    size = len(enclosure.cells)
    sides = [enclosure.trace(block) for block in node.blocks]
    _check_alike(node, sides[0][2], sides[1][2])
    changed = [cell for cell in enclosure.cells if any(cell in cells for _, cells, _ in sides)]
    kept = [*range(count), *(count + enclosure.cells.index(cell) for cell in changed)]

    def side(graph: Any) -> Any:
        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            returned = graph(*inputs[:size], *enclosure.unpacked(inputs[size:]))
            return tuple(_dense(returned[index]) for index in kept)

        return run

    inputs = [*map(_dense, enclosure.contents), *enclosure.packed()]
    results = private.branch(condition.tensor, side(sides[0][0]), side(sides[1][0]), inputs)
    enclosure.store(changed, results[count:])
    return [_from_tensor(replayer, v, tensor, NEVER) for v, tensor in zip(node.results, results, strict=False)]


def _is_partial(node: Aten) -> bool:
    if node.name in LOOKUPS or node.name in _TOTAL:
        return False
    if node.name in ("index_put", "index_put_"):
        return any(index.dtype is not torch.bool for index in values_in(node.args[1]))
    return node.name.startswith(_PARTIAL)


def _may_move(node: Node) -> bool:
    """Whether an integer from the data may say where `node` reads or writes."""
    has_integer = any(value.kind is Kind.INT and value.depends is Depends.DATA for value in values_in(node.args))
    return has_integer and isinstance(node, Aten) and not is_elementwise(node)


def _is_counted_by_sizes(node: Loop) -> bool:
    counter = count_of(node)
    return counter is not None and all(value.depends < Depends.DATA for value in values_in(counter.stop))


def _may_run_anyway(block: Block) -> bool:
    for node in walk(block):
        if (is_random(node) and name_of(node) not in WITH_DRAWS) or (isinstance(node, Aten) and _is_partial(node)):
            return False
        if isinstance(node, Loop) and not _is_counted_by_sizes(node):
            return False
        if isinstance(node, Call) and not all(_may_run_anyway(program.forward) for program in node.programs):
            return False
    return True


def _both_sides(replayer: Replayer, node: If, condition: Held) -> list[Any]:
    if not all(map(_may_run_anyway, node.blocks)):
        raise unexportable(
            "a gradient passes through it, and one side could fail or draw random numbers", node.location
        )
    cells = [
        part for part in parts_of([replayer.values[value] for value in free_values(node)]) if isinstance(part, Cell)
    ]
    sides, changed, draws = [], {}, SharedDraws(node, replayer.draw)
    for block, taken in zip(node.blocks, (condition, compute("not", [condition])), strict=True):
        both = taken if replayer.taken is None else compute("and", [replayer.taken, taken])
        inner = replace(replayer, memory=replayer.memory.fork(), values=dict(replayer.values), taken=both, nested=True)
        inner.draw = draws.first if block is node.then else draws.second
        for cell in dict.fromkeys(cells):
            tensor, flow = replayer.memory.contents[cell]
            # The side not taken gets zeros as its gradient, and may make NaN of them.
            if replayer.matters(flow):
                inner.memory.contents[cell] = Content(torch.where(taken.tensor, tensor, without_gradient(tensor)), flow)
        before = inner.memory.fork()
        sides.append((inner, inner.block(block)))
        changed.update(dict.fromkeys(inner.memory.changed(before)))
    draws.finish()
    for index, pair in enumerate(zip(sides[0][1], sides[1][1], strict=True)):
        # A flag beside it says whether a tensor is there. In a `vjp`, a gradient of None becomes zeros.
        if pair.count(None) == 1:
            if replayer.transposes:
                raise unexportable("whether a gradient is None depends on values", node.location)
            (inner, results), (other, theirs) = sides if pair[0] is None else sides[::-1]
            results[index] = inner.memory.new(torch.zeros_like(other.tensors(theirs[index])))
    tensors = [
        [*(_as_tensor(inner, node, result) for result in results), *map(inner.memory.values, changed)]
        for inner, results in sides
    ]
    _check_alike(node, *tensors)
    picked = iter([torch.where(condition.tensor, a, b) for a, b in zip(*tensors, strict=True)])
    each = [[*map(inner.flow, results), *(inner.memory.contents[c].flow for c in changed)] for inner, results in sides]
    flows = [first.either(second) for first, second in zip(*each, strict=True)]
    for (inner, _), own in zip(sides, each, strict=True):
        missed = functools.reduce(
            operator.or_, (both.reach & ~one.reach for both, one in zip(flows, own, strict=True)), 0
        )
        assert inner.taken is not None
        replayer.sides_without_gradient.append(SideWithoutGradient(inner.taken, missed, node.location))
    merged = [
        _from_tensor(replayer, value, next(picked), flow) for value, flow in zip(node.results, flows, strict=False)
    ]
    for cell, flow in zip(changed, flows[len(merged) :], strict=True):
        replayer.memory.contents[cell] = Content(next(picked), flow)
    return _with_known_numbers(condition, merged, sides[0][1], sides[1][1])


def _with_known_numbers(condition: Held, merged: list[Any], then: list[Any], orelse: list[Any]) -> list[Any]:
    """A number that a branch gives keeps its example, and stays a constant if both sides agree on it."""
    for index, (a, b) in enumerate(zip(then, orelse, strict=True)):
        if type(a) in (bool, int) and type(a) is type(b) and a == b:
            merged[index] = a
        elif isinstance(merged[index], Held) and condition.example is not None:
            own = a if condition.example else b
            merged[index] = Held(merged[index].tensor, own.example if type(own) is Held else private.example_of(own))
    return merged


def _is_open(condition: Any) -> bool:
    return isinstance(condition, Held) or (is_symbolic(condition) and private.example_of(condition) is None)


def branch(replayer: Replayer, node: If, condition: Any) -> list[Any]:
    if type(condition) is torch.SymBool and not (_is_open(condition) or _is_decided(condition)):
        if (flags := sized.joined_flags(replayer, node, condition)) is not None:
            return flags
        pad = sized.padding_in(node)
        if pad and not _is_shared(replayer, node) and (padded := sized.always_padded(replayer, node, pad, condition)):
            return padded
    if not _is_open(condition) or replayer.is_fixed(node):
        text = node.text.replace("{", "{{").replace("}", "}}") + " is {}"
        return replayer.block(node.then if replayer.fix(condition, node, text) else node.orelse)
    held = hold(condition)
    try:
        _check_unshared(replayer, node)
        # `cond` must return something, and a branch that only checks is cheap.
        only_checks = not node.results and all(map(_may_run_anyway, node.blocks))
        only_checks &= not any(_may_move(inner) or is_random(inner) for inner in _inner_nodes(node))
        optional = any(isinstance(inner, Prim) and inner.name == "absent" for inner in _inner_nodes(node))
        is_flag = node.args[0] in replayer.flags
        only_numbers = all(isinstance(inner, Prim | If) for inner in _inner_nodes(node))
        only_numbers &= all(value.kind is not Kind.TENSOR for value in node.results)
        both = is_flag or only_checks or only_numbers or optional or replayer.taken is not None
        replayer.flags.update(node.results if is_flag and only_numbers else ())
        return (_both_sides if both or _passes_gradient(replayer, node, ()) else _cond)(replayer, node, held)
    except GradwrightError:
        if held.example is not None:
            replayer.give_up(node)
        raise


def _while(replayer: Replayer, node: Loop, first: Sequence[Any], appended: dict[int, Value]) -> list[Any]:
    """Each list in `appended` is carried as a tensor with a row for each iteration."""
    _check_unshared(replayer, node)
    kept = [position for position in range(len(first)) if position not in appended]
    start = [_dense(_as_tensor(replayer, node, first[position])) for position in kept]
    params, results = ([values[position] for position in kept] for values in (node.body.params, node.body.results))
    enclosure, count, lists = _Enclosure(replayer, node), len(start), len(appended)
    nodes = without_appends(node.body, appended)
    graph, changed, returned = enclosure.trace(Block(params, nodes, [*results, *appended.values()]), start)
    _check_alike(node, [*start, *enclosure.contents], [*returned[:count], *returned[count + lists :]])
    moving = [enclosure.cells.index(cell) for cell in changed]
    steady = [index for index in range(len(enclosure.cells)) if index not in moving]
    tables: list[torch.Tensor] = []
    if appended and (counter := count_of(node)) is not None:
        row, done, stop = kept.index(counter.position), first[counter.position], replayer.read(counter.stop)
        replayer.require(compute("gt", [stop, 0]), "stack expects a non-empty TensorList")
        tables = [torch.zeros((stop - done, *item.shape), dtype=item.dtype) for item in returned[count : count + lists]]

    def body(*inputs: Any) -> tuple[torch.Tensor, ...]:
        contents = dict(zip([*moving, *steady], inputs[count + lists :], strict=False))
        rest = enclosure.unpacked(inputs[count + lists + len(contents) :])
        found = graph(*inputs[:count], *map(contents.get, sorted(contents)), *rest)
        filled = [
            inputs[index].index_put([(inputs[row] - done).reshape(1)], found[index].unsqueeze(0))
            for index in range(count, count + lists)
        ]
        return tuple(map(_dense, (*found[:count], *filled, *(found[count + lists + index] for index in moving))))

    carried = [*start, *tables, *(_dense(enclosure.contents[index]) for index in moving)]
    others = [*(_dense(enclosure.contents[index]) for index in steady), *enclosure.packed()]
    last = private.loop(lambda running, *_: running.clone(), body, carried, others)
    enclosure.store(changed, last[count + lists :])
    after = {p: _from_tensor(replayer, node.results[p], tensor, NEVER) for p, tensor in zip(kept, last, strict=False)}
    for position, table in zip(appended, last[count:], strict=False):
        earlier = [item.unsqueeze(0) for item in replayer.tensors(first[position])]
        after[position] = Rows(replayer.memory.new(torch.cat([*earlier, table]), NEVER))
    return [after[position] for position in range(len(first))]


def _is_decided(condition: Any) -> bool:
    if not is_symbolic(condition):
        return type(condition) is bool
    return private.is_certain(condition) or private.is_certain(torch.sym_not(condition))


def _lists_filled_by(replayer: Replayer, node: Loop, carried: list[Any]) -> dict[int, Value] | None:
    """None if the loop can't stay a loop."""
    if replayer.is_fixed(node) or None in leaves(carried) or _passes_gradient(replayer, node, carried):
        return None
    appended, counter = appended_by(node, replayer.root), count_of(node)
    if appended is None or sum(type(value) is list for value in carried) != len(appended):
        return None
    has_size = (
        counter is not None
        and type(carried[counter.position]) is int
        and not isinstance(replayer.read(counter.stop), Held)
    )
    return appended if has_size or not appended else None


def loop(replayer: Replayer, node: Loop, carried: list[Any]) -> list[Any]:
    counter, place = count_of(node), (Loop, node.location)
    stop = None if counter is None else replayer.read(counter.stop)
    length = stop.example if isinstance(stop, Held) else private.example_of(stop)
    size = (length or 0) * sum(isinstance(inner, Aten | Call) for inner in walk(node.body))
    count, fixed = 0, False
    while True:
        is_open = not _is_decided(carried[0])
        may_stay = (is_open or size > MAX_UNROLLED) and (count > 0 or place not in replayer.notes.peeled)
        if may_stay and (appended := _lists_filled_by(replayer, node, carried)) is not None:
            try:
                return _while(replayer, node, carried, appended)
            except Exception:
                if hold(carried[0]).example is not None and place not in replayer.notes.peeled:
                    # The first iteration may give the state its shape.
                    replayer.notes.peeled.add(place)
                    raise Retry from None
                if hold(carried[0]).example is not None:
                    replayer.give_up(node)
                raise
        if may_stay and size > MAX_UNROLLED:
            reason = f"this loop runs {length:,} times, and would unroll into more than {MAX_UNROLLED:,} operations"
            raise unexportable(
                reason, node.location, "Ship one step with `state=`, or ship to .pt, which keeps the loop."
            )
        fixed |= is_open and may_stay
        if not replayer.fix(carried[0], node, "this loop goes on: {}" if isinstance(carried[0], Held) else ""):
            break
        carried, count = replayer.block(node.body, carried), count + 1
    if fixed:
        way_out = '; backend="native" may keep it a loop' if replayer.differentiable else ""
        replayer.assume(f"this loop runs {count if length is None else length} times{way_out}", node)
    return carried
