"""Specialises branches and loops. A loop becomes scans where it can, and otherwise stays a loop."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._findings.finding import Location
from ..facts import name_of
from ..graph import Block, If, Loop, Node, Prim, Value, values_in
from ..typed.builder import Dims, Untyped, is_tensor, key_of
from .calls import Calls
from .scanning import Scanning, side_taken, trip_count


def _differs_at_first(loop: Loop) -> bool:
    """Whether the first trip starts from other shapes than it leaves."""
    return any((a.dtype, a.shape) != (b.dtype, b.shape) for a, b in zip(loop.body.params, loop.results, strict=True))


def _branches_on_state(loop: Loop) -> bool:
    """Whether a trip looks at the shape of a state, as one does that makes the state anew for another batch."""
    found = set(filter(is_tensor, loop.body.params))
    for node in loop.body.nodes:
        if isinstance(node, Prim | If) and found.intersection(values_in(node.args)) and name_of(node) != "dtype":
            if isinstance(node, If):
                return True
            found.update(node.results)
    return False


class Control(Calls):
    def __init__(self, root: Block, examples: Sequence[Any], device: torch.device, **options: bool) -> None:
        super().__init__(root, examples, device, **options)
        # The sizes that are known in each new block.
        self.dims_in: dict[Block, ChainMap[Value, Dims]] = {}
        # Why each loop that stays one does.
        self.reasons: dict[Location, str] = {}

    def specialised(self) -> Block:
        return self._block(self.root, self.root.params)

    def _block(self, block: Block, params: list[Value]) -> Block:
        with self.typed.block() as nodes:
            self.renamed.update(zip(block.params, params, strict=True))
            self.nodes(block.nodes)
            made = Block(params, nodes, list(map(self.whole, block.results)))
            self.dims_in[made] = self.typed.dims
        return made

    def node(self, node: Node) -> None:
        if isinstance(node, If):
            self._branch(node)
        elif isinstance(node, Loop) and not self.is_strict:
            self._loop(node)
        elif isinstance(node, Loop):
            raise Untyped("it has a loop")
        else:
            super().node(node)

    def _branch(self, node: If) -> None:
        condition, typed = self.arg(node.args[0]), self.typed
        is_optional = any(name_of(inner) == "absent" for block in node.blocks for inner in block.nodes)
        if not isinstance(condition, Value) or self.is_strict or (is_optional and typed.hint(condition) is not None):
            side = side_taken(self, node)
            self.nodes(side.nodes)
            self.renamed.update(zip(node.results, self.arg(tuple(side.results)), strict=True))
            return
        sides = [self._block(block, []) for block in node.blocks]
        results, taken = [replace(value) for value in node.results], typed.hint(condition)
        for old, new, *given in zip(node.results, results, *(side.results for side in sides), strict=True):
            self.renamed[old] = given[0] if key_of(given[0]) == key_of(given[1]) else new
            likely = given if taken is None else [given[not taken]]
            self.note_flags([new], self.active.intersection(likely), self.inert.issuperset(given))
            if is_tensor(new):
                shapes = [
                    typed.canonical(self.dims_in[side].get(value)) for side, value in zip(sides, given, strict=True)
                ]
                if shapes[0] is not None and shapes[0] == shapes[1] and given[0].dtype is given[1].dtype:
                    typed.dims[new], new.dtype, new.shape = shapes[0], given[0].dtype, typed.example(shapes[0])
            elif taken is not None and typed.hint(likely[0]) is not None:
                typed.hints[new] = typed.hint(likely[0])
        typed.add(If((condition,), results, node.location, sides[0], sides[1], node.text))

    def _loop(self, node: Loop) -> None:
        typed = self.typed
        if typed.hint(trip_count(self, node)) == 1:
            following = self._after_first_trip(node)
            typed.as_in_example(following[0], "whether a loop goes on")
            return self.renamed.update(zip(node.results, typed.canonical(following), strict=True))
        try:
            with typed.attempt():
                peels = _differs_at_first(node) or _branches_on_state(node)
                return Scanning(self, node, self._after_first_trip(node) if peels else self.arg(node.args)).run()
        except Untyped as error:
            self.reasons[typed.where] = str(error)
        typed.where = node.location
        can_peel = _differs_at_first(node) and typed.hint(self.arg(node.args[0])) is True
        if can_peel:
            self._after_first_trip(node)
        args = tuple(map(self.whole, node.body.results if can_peel else node.args))
        active = [arg in self.active for arg in args]
        while True:
            params = [replace(value) for value in node.results]
            for param, flag in zip(params, active, strict=True):
                self.note_flags([param], flag, False)
            body = self._block(node.body, params)
            before, active = (
                active,
                [flag or value in self.active for flag, value in zip(active, body.results, strict=True)],
            )
            if before == active:
                break
        results = [replace(value) for value in node.results]
        for result, flag in zip(results, active, strict=True):
            self.note_flags([result], flag, False)
        self.renamed.update(zip(node.results, results, strict=True))
        typed.add(Loop(args, results, node.location, body))

    def _after_first_trip(self, node: Loop) -> tuple[Any, ...]:
        """Adds the first trip on its own, and returns what the second starts from."""
        args = self.arg(node.args)
        self.typed.assume(args[0], "a loop runs")
        self.renamed.update(zip(node.body.params, args, strict=True))
        self.nodes(node.body.nodes)
        self.typed.where = node.location
        following: tuple[Any, ...] = self.arg(tuple(node.body.results))
        return following
