"""Who else can reach the memory of a tensor in a trace."""

import functools
import itertools

from ..facts import is_elementwise, name_of
from ..graph import Aten, Block, Call, Kind, Loop, Node, Prim, Value, values_in, walk
from ..passes.aliases import Aliases, overwritten_by, sources
from ..program import Program
from ..typed.nodes import Inlined, Known
from ..typed.operators import is_view

# These elementwise operators may return their argument.
_PASSING = ("to", "type_as", "contiguous", "positive", "conj", "conj_physical", "real", "imag")
_ALWAYS_NEW = ("view", "view_as", "reshape", "reshape_as", "alias", "detach", "expand", "unsqueeze")


@functools.lru_cache(maxsize=256)
def _returned(program: Program) -> list[int]:
    """The inputs whose memory an output may have."""
    aliases = Aliases(program.forward, shared=shared)
    every = range(len(program.inputs))
    return [i for i in every if program.opaque or aliases.overlap(program.inputs[i], program.outputs)]


def shared(node: Node) -> list[Value]:
    """As `sources`, with fewer false positives."""
    if isinstance(node, Known | Inlined):
        return [arg for arg in values_in(node.args) if arg.dtype is not None] if is_view(node) else []
    if isinstance(node, Call):
        return list(values_in([node.args[index] for program in node.programs for index in _returned(program)]))
    return [] if is_elementwise(node) and name_of(node) not in _PASSING else sources(node)


def _keeps_tensors(program: Program) -> bool:
    pairs = zip(program.residuals, program.saved, strict=True)
    return any(value.kind in (Kind.TENSOR, Kind.TENSORS) and not is_saved for value, is_saved in pairs)


def _passed(node: Node) -> list[Value]:
    """The arguments that the result of `node` may be, as the very same tensor."""
    return [] if name_of(node) in _ALWAYS_NEW else shared(node)


class Memory:
    def __init__(self, root: Block) -> None:
        self.aliases = Aliases(root, shared=shared)
        self._given = set(root.params)
        compared = [node.args for node in walk(root) if isinstance(node, Prim) and node.name == "is_same"]
        self._exposed = {owner for value in values_in([root.results, compared]) for owner in self.aliases.owners(value)}
        self._tensors = Aliases(root, shared=_passed)
        self._returned = list(values_in([root.results, compared]))
        self._positions = dict(zip(walk(root), itertools.count()))
        # For each owner of memory, the position of its last write. One in a loop lasts until the loop's end.
        self._last_write: dict[Value, int] = {}
        # The inputs that are overwritten in a way that autograd can't see.
        self._hidden: set[Value] = set()
        self._versions = Aliases(root, versions=True, shared=shared)
        self._note_writes(root, 0)

    def _note_writes(self, block: Block, until: int) -> None:
        for node in block.nodes:
            for value in overwritten_by(node):
                owners = self.aliases.owners(value)
                self._last_write.update(dict.fromkeys(owners, max(until, self._positions[node])))
                is_declared = isinstance(node, Aten) and node.name.endswith("_") and value is node.args[0]
                self._hidden |= self._given & (owners - self._versions.owners(value) if is_declared else owners)
            for inner in node.blocks:
                end = max(map(self._positions.__getitem__, walk(inner)), default=0) if isinstance(node, Loop) else 0
                self._note_writes(inner, max(until, end))

    @property
    def written_inputs(self) -> list[Value]:
        return [owner for owner in self._last_write if owner in self._given]

    def is_written(self, value: Value) -> bool:
        return any(owner in self._last_write for owner in self.aliases.owners(value))

    def is_volatile(self, value: Value, node: Node) -> bool:
        """Whether the trace may overwrite `value` at `node` or after it, or unseen by autograd in its next call."""
        owners = [owner for owner in self.aliases.owners(value) if owner in self._last_write]
        # Autograd doesn't watch what a Function keeps on `ctx`.
        is_kept = isinstance(node, Call) and any(_keeps_tensors(program) for program in node.programs)
        unseen = self._given if is_kept else self._hidden
        return any(owner in unseen or self._last_write[owner] >= self._positions[node] for owner in owners)

    def is_exposed(self, value: Value) -> bool:
        return not self._exposed.isdisjoint(self.aliases.owners(value))

    def is_returned(self, value: Value) -> bool:
        """As `is_exposed`, for the tensor itself and not its memory."""
        return self._tensors.overlap(value, self._returned)

    def is_given(self, value: Value) -> bool:
        return not self._given.isdisjoint(self.aliases.owners(value))

    def is_private(self, value: Value) -> bool:
        return not (self.is_given(value) or self.is_exposed(value))
