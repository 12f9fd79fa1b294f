"""Takes the loops out of a model's trace, each into a native operator, so that a `.pt2` file serves any length."""

import contextlib
from dataclasses import replace

from ..._backends.looping import as_program, may_run_twice
from ..._capture.function import Captured
from ..._capture.traces import Trace, Use
from ..._findings.errors import Unsupported
from ..._ir.builder import with_blocks
from ..._ir.graph import Aten, Block, Call, Kind, Loop, Node, Prim, Value, free_values, used_in, uses, values_in, walk
from ..._ir.passes.aliases import Aliases, overwritten_by
from ..._ir.passes.dead_code import prune


class _Outliner:
    def __init__(self, trace: Trace) -> None:
        self.uses = dict(trace.uses)
        self.makers = {value: node for node in walk(trace.block) for value in node.results}
        self.aliases = Aliases(trace.block)
        self.overwritten = [value for node in walk(trace.block) for value in overwritten_by(node)]

    def _list_makers(self, values: list[Value]) -> list[Node]:
        """The nodes that make the lists of tensors among `values`, in order."""
        nodes = [self.makers.get(value) for value in values if value.kind is Kind.TENSORS]
        own = [node for node in nodes if isinstance(node, Prim) and node.name in ("tensors", "concat")]
        return list(dict.fromkeys(each for node in own for each in (*self._list_makers(list(uses(node))), node)))

    def _piece(self, loop: Loop, rest: Block) -> Block | None:
        """The loop with the nodes that start and join its lists. Those that join them are taken out of `rest`."""
        joins: list[Node] = [
            node
            for node in rest.nodes
            if isinstance(node, Aten) and node.name in ("stack", "cat") and list(uses(node)) == [node.args[0]]
            if node.args[0] in loop.results
        ]
        nodes = [*self._list_makers([*values_in(loop.args), *free_values(loop)]), loop, *joins]
        read_later = set(used_in(replace(rest, nodes=[node for node in rest.nodes if node not in joins])))
        piece = Block([], nodes, [value for node in (loop, *joins) for value in node.results if value in read_later])
        own = {v for node in walk(piece) for v in (*node.results, *(p for b in node.blocks for p in b.params))}
        piece.params = [value for value in dict.fromkeys(used_in(piece)) if value not in own]
        fits = all(value.kind is Kind.TENSOR for value in piece.results) and may_run_twice(piece)
        fits &= all(value.kind is not Kind.TENSORS for value in piece.params)
        is_shared = any(self.aliases.overlap(value, self.overwritten) for value in [*piece.params, *piece.results])
        return piece if fits and piece.results and not is_shared else None

    def _call(self, loop: Loop, piece: Block) -> Call:
        program = as_program(piece, loop.location)
        call = Call(tuple(piece.params), list(piece.results), loop.location, (program,))
        self.uses[call] = Use(Captured(type(f"the loop at {loop.location.brief}", (), {}), (), (program,)), [])
        return call

    def block(self, block: Block) -> Block:
        done, pending = [], list(block.nodes)
        while pending:
            node = pending.pop(0)
            if not isinstance(node, Loop):
                node = with_blocks(node, self.block)
            elif piece := self._piece(node, Block([], pending, block.results)):
                # A Function that has no portable form keeps the loop as it is.
                with contextlib.suppress(Unsupported):
                    node = self._call(node, piece)
                    pending = [each for each in pending if each not in piece.nodes]
            done.append(node)
        return Block(block.params, done, block.results)


def with_native_loops(trace: Trace) -> Trace | None:
    """None if it has no loop that an operator can stand for."""
    if not any(isinstance(node, Loop) for node in walk(trace.block)):
        return None
    outliner = _Outliner(trace)
    block = prune(outliner.block(trace.block))
    calls = {node: outliner.uses[node] for node in walk(block) if isinstance(node, Call)}
    return replace(trace, block=block, uses=calls) if calls.keys() - trace.uses.keys() else None
