"""Finds where a model overwrites what its Functions were given or have returned, before their backward runs.

That is later in the same call, in a loop's next round, or in the model's next call: several forwards may come before
one backward.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..._backends.choice import Overwrites
from ..._capture.function import Captured
from ..._capture.model import CapturedModel
from ..._capture.signature import Hole
from ..._capture.traces import Trace
from ..._findings.finding import Location
from ..._ir.effects import written
from ..._ir.graph import Aten, Call, Loop, Node, Prim, Value, values_in, walk
from ..._ir.passes.aliases import Aliases, overwritten_inputs
from ..._objects.members import Path
from ..._torch_private.operators import schema


@dataclass(frozen=True)
class _Write:
    node: Node
    target: Value
    # Whether it raises the version of the tensor, so that a backward which has saved that raises.
    versioned: bool


class _Writes:
    """The writes in one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.memory = trace, Aliases(trace.block)
        self.nodes = list(walk(trace.block))
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.all = list(self._find())

    def _find(self) -> Iterator[_Write]:
        versions = Aliases(self.trace.block, versions=True)
        data = [node.results[0] for node in self.nodes if isinstance(node, Prim) and node.name == "data"]
        for node in self.nodes:
            if isinstance(node, Call):
                for program in node.programs:
                    for index in overwritten_inputs(program):
                        yield from (_Write(node, v, index in program.dirty) for v in values_in(node.args[index]))
            # Batch norm changes its statistics without a word in its schema, and without a new version.
            is_quiet = isinstance(node, Aten) and (
                node.name == "set_data" or not any(formal.written for formal in schema(node.op).formals)
            )
            for target in written(node):
                yield _Write(node, target, not is_quiet and not versions.overlap(target, data))

    def lasting(self) -> Iterator[tuple[Path | int, Value]]:
        """What outlives the call: each input by its position, and each member by its path or `id`."""
        count = len(self.trace.input_examples)
        names = [id(member) if isinstance(member, torch.Tensor) else member for member in self.trace.members]
        yield from zip([*range(count), *names], self.trace.block.params, strict=False)
        for path, template in self.trace.writes.items():
            if type(template) is Hole:
                yield path, self.trace.block.results[template.index]

    def after(self, call: Call) -> list[_Write]:
        """Those that may follow `call` in the same trace."""
        around = next((node for node in self.nodes if isinstance(node, Loop) and call in walk(node.body)), call)
        return [write for write in self.all if self.positions[write.node] > self.positions[around]]


def _first(writes: list[_Write]) -> Location | None:
    return writes[0].node.location if writes else None


def overwrites_in(captured: CapturedModel) -> dict[Captured, Overwrites]:
    """For each Function that the model calls."""
    traces = [_Writes(trace) for trace in captured.traces]
    by_name: dict[Path | int, list[_Write]] = {}
    for writes in traces:
        for name, value in writes.lasting():
            by_name.setdefault(name, []).extend(w for w in writes.all if writes.memory.overlap(w.target, [value]))
    found: dict[Captured, list[_Write]] = {}
    for writes in traces:
        lasting = [(name, value) for name, value in writes.lasting() if by_name[name]]
        for call in (node for node in writes.nodes if isinstance(node, Call)):
            # A call's results count as sharing memory with its arguments.
            own = found.setdefault(writes.trace.uses[call].captured, [])
            if writes.all:
                own += [write for write in writes.after(call) if writes.memory.overlap(write.target, call.results)]
            own += [w for name, value in lasting if writes.memory.overlap(value, call.results) for w in by_name[name]]
    return {
        function: Overwrites(_first(writes), _first([write for write in writes if not write.versioned]))
        for function, writes in found.items()
    }
