"""Which tensors may share memory. The answer errs towards "yes"."""

from .._ir.effects import written
from .._ir.graph import Aten, Block, Call, If, Kind, Loop, Node, Prim, Value, values_in, walk
from .._ir.program import Program
from .._torch_private import is_composite, schema

# Composite operators may return an argument without a word in their schema. These never do.
_FRESH_COMPOSITES = frozenset(
    """absolute argsort clip conv1d conv2d conv3d cross_entropy_loss divide gelu greater greater_equal isfinite
    layer_norm less less_equal linear log_softmax logical_not matmul multiply negative not_equal one_hot outer
    repeat_interleave softmax special_expit square std subtract tile true_divide var where""".split()  # noqa: SIM905
)


def _holders(arg: object) -> list[Value]:
    return [value for value in values_in(arg) if value.kind in (Kind.TENSOR, Kind.TENSORS)]


def sources(node: Node) -> list[Value]:
    """The arguments whose memory the results of an operator or primitive may share."""
    if isinstance(node, Aten):
        declared = [arg for formal, arg in zip(schema(node.op).formals, node.args, strict=True) if formal.aliased]
        if declared or node.name in _FRESH_COMPOSITES:
            return _holders(declared)
        if node.name == "type_as":
            return _holders(node.args[0])
        return _holders(node.args) if is_composite(node.op) or node.name.startswith("_unsafe_") else []
    return _holders(node.args) if isinstance(node, Prim | Call) else []


class Aliases:
    """Sets of values that may share memory. Parameters of the block count as apart from each other."""

    def __init__(self, block: Block) -> None:
        self._parent: dict[Value, Value] = {}
        for node in walk(block):
            if isinstance(node, If):
                groups = list(zip(node.results, node.then.results, node.orelse.results, strict=True))
            elif isinstance(node, Loop):
                columns = zip(node.args, node.body.params, node.body.results, strict=True)
                groups = [(result, column, ()) for result, column in zip(node.results, columns, strict=True)]
            else:
                groups = [(result, sources(node), ()) for result in _holders(node.results)]
            if isinstance(node, Aten) and node.name in ("set_data", "set_"):
                groups.append((node.args[0], node.args[1:], ()))
            for first, *others in groups:
                for other in _holders(others):
                    if self.root(other) is not self.root(first):
                        self._parent[self.root(first)] = self.root(other)
        self._written = {self.root(value) for node in walk(block) for value in written(node)}

    def root(self, value: Value) -> Value:
        path = []
        while value in self._parent:
            path.append(value)
            value = self._parent[value]
        self._parent.update(dict.fromkeys(path, value))
        return value

    def is_written(self, value: Value) -> bool:
        return self.root(value) in self._written

    def overlap(self, value: Value, others: list[Value]) -> bool:
        return any(self.root(value) is self.root(other) for other in others)


def overwritten_inputs(program: Program) -> list[int]:
    """The inputs that forward may overwrite, marked dirty or not."""
    aliases = Aliases(program.forward)
    return [i for i, value in enumerate(program.inputs) if i in program.dirty or aliases.is_written(value)]
