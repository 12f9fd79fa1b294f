"""Which tensors may share memory. The answer errs towards "yes"."""

from collections.abc import Callable

from ..._torch_private.operators import is_composite, schema
from ..effects import written
from ..graph import Aten, Block, Call, If, Kind, Loop, Node, Prim, Value, values_in, walk
from ..program import Program

# Composite operators may return an argument without a word in their schema. These never do.
_FRESH_COMPOSITES = frozenset(
    """absolute argsort batch_norm clip conv1d conv2d conv3d cross_entropy_loss divide gelu greater greater_equal
    group_norm instance_norm isfinite layer_norm less less_equal linear log_softmax logical_not matmul multiply negative
    not_equal one_hot outer repeat_interleave softmax special_expit square std subtract tile true_divide var
    where""".split()  # noqa: SIM905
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


def _links(node: Node, shared: Callable[[Node], list[Value]]) -> list[tuple[Value, list[Value]]]:
    """Pairs of a value and those whose memory it may have."""
    if isinstance(node, If):
        columns = zip(node.results, node.then.results, node.orelse.results, strict=True)
        return [(result, _holders(sides)) for result, *sides in columns]
    if isinstance(node, Loop):
        rows = zip(node.results, node.body.params, node.args, node.body.results, strict=True)
        return [link for result, param, *given in rows for link in ((param, _holders(given)), (result, [param]))]
    if isinstance(node, Aten) and node.name in ("set_data", "set_"):
        return [(node.args[0], _holders(node.args[1:]))]
    return [(result, shared(node)) for result in _holders(node.results)]


class Aliases:
    """Tells which values of a block may share memory. Its parameters count as apart from each other.

    With `versions`, the question is which tensors share a version counter, so that autograd would notice a write to
    one of them in the other. A result of `.data` has a counter of its own.
    """

    def __init__(
        self, block: Block, *, versions: bool = False, shared: Callable[[Node], list[Value]] = sources
    ) -> None:
        self._owners: dict[Value, frozenset[Value]] = {}
        nodes = [node for node in walk(block) if not (versions and getattr(node, "name", "") in ("data", "set_data"))]
        links = [link for node in nodes for link in _links(node, shared) if link[1]]
        changed = True
        while changed:
            changed = False
            for value, others in links:
                owners = self.owners(value).union(*map(self.owners, others))
                changed |= owners != self.owners(value)
                self._owners[value] = owners
        self._written = {owner for node in walk(block) for value in written(node) for owner in self.owners(value)}

    def owners(self, value: Value) -> frozenset[Value]:
        """The values that may have allocated the memory of `value`."""
        return self._owners.get(value) or frozenset((value,))

    def is_written(self, value: Value) -> bool:
        return not self._written.isdisjoint(self.owners(value))

    def overlap(self, value: Value, others: list[Value]) -> bool:
        return any(not self.owners(value).isdisjoint(self.owners(other)) for other in others)

    def may_copy(self, value: Value, exposed: object) -> bool:
        """Whether a copy could stand for `value`: it isn't written, and has no two names among those `exposed`."""
        names = [other for other in set(_holders(exposed)) if self.overlap(value, [other])]
        return not self.is_written(value) and len(names) < 2 and all(name.kind is Kind.TENSOR for name in names)


def overwritten_inputs(program: Program) -> list[int]:
    """The inputs that forward may overwrite, marked dirty or not."""
    aliases = Aliases(program.forward)
    return [i for i, value in enumerate(program.inputs) if i in program.dirty or aliases.is_written(value)]


def overwritten_by(node: Node) -> list[Value]:
    """As `written`, and for a call the arguments that any of its programs may overwrite."""
    if isinstance(node, Call):
        return [v for p in node.programs for index in overwritten_inputs(p) for v in values_in(node.args[index])]
    return written(node)
