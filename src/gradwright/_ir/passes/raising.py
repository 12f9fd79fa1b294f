"""Sees to it that a file raises where eager does, and says why where eager would have gone on in a handler.

Every format removes operations whose results nobody reads, and none removes a guard. So such an operation gets a guard
that reads its result.
"""

from collections.abc import Collection
from typing import Any

import torch

from ..._torch_private.operators import Overload
from ..builder import Builder
from ..effects import has_effect
from ..errors import Anchor, Mirror, Protected, checks_values, divides_integers
from ..facts import data_read_by, is_elementwise
from ..graph import Aten, Block, Call, Guard, If, Kind, Node, Prim, Value, values_in, walk

aten = torch.ops.aten
# An operator that raises for a matrix, and its twin that reports the same in `info`.
_REPORTING = dict.fromkeys(("linalg_cholesky", "cholesky"), aten.linalg_cholesky_ex.default)
_REPORTING |= dict.fromkeys(("linalg_inv", "inverse", "linalg_solve"), aten.linalg_inv_ex.default)
_REPORTING |= {"linalg_lu_factor": aten.linalg_lu_factor_ex.default}
_ITERATIVE = ("linalg_svd", "svd", "linalg_eig", "linalg_pinv", "pinverse", "linalg_lstsq", "linalg_matrix_rank")


class _Writer(Builder):
    """Makes the guards that stand beside the node `subject`."""

    def __init__(self, subject: Node) -> None:
        super().__init__(subject.location, subject.grad_mode, subject.region)
        self.subject = subject

    def tensor(self, op: Overload, *args: Any, dtype: torch.dtype = torch.bool, shape: Any = None) -> Value:
        """The last result of `op`, with hints for the kernels. Missing arguments are the subject's own, by name."""
        own = self.subject.named if isinstance(self.subject, Aten) else {}
        last = self.aten(op, *args, **{name: arg for name, arg in own.items() if name != "self"})
        for result in self.nodes[-1].results:
            result.depends, result.dtype, result.shape = args[0].depends, args[0].dtype, args[0].shape
        last.dtype, last.shape = dtype, args[0].shape if shape is None else shape
        return last

    def count(self, mask: Value) -> Value:
        return self.prim("item_int", self.tensor(aten.sum.default, mask, None, dtype=torch.int64, shape=()))

    def guard(self, kind: type[Guard], holds: Value, message: str) -> None:
        self.add(kind((holds,), [], self.subject.location, message, True))

    def assume(self, holds: Value) -> None:
        assert isinstance(self.subject.location, Protected)
        self.guard(Guard, holds, self.subject.location.failure)

    def anchor(self, kind: type[Guard], value: Value) -> None:
        if value.kind is Kind.TENSOR:
            value = self.count(self.tensor(aten.ne.Tensor, value, value))
        elif value.kind in (Kind.INTS, Kind.TENSORS):
            value = self.prim("length", value)
        elif value.kind is Kind.BOOL:
            value = self.prim("int", value)
        magnitude = self.prim("abs", value if value.kind is Kind.FLOAT else self.prim("float", value))
        self.guard(kind, self.prim("not", self.prim("lt", magnitude, 0.0)), "this never fails")

    def outside(self, index: Value, length: Value, *, from_end: bool) -> list[Value]:
        return [
            self.tensor(aten.lt.Scalar, index, self.prim("neg", length) if from_end else 0),
            self.tensor(aten.ge.Scalar, index, length),
        ]

    def faults(self, node: Aten) -> list[Value]:
        """Masks that have a true element where `node` would raise."""
        name, named, first = node.name.removesuffix("_"), node.named, node.args[0] if node.args else None
        if name in _REPORTING:
            if name != "linalg_lu_factor":
                # On floats, so that an exported graph checks it with this message.
                rows, columns = (self.prim("float", self.prim("size", first, dim)) for dim in (-2, -1))
                self.assume(self.prim("eq", rows, columns))
            info = self.tensor(_REPORTING[name], first, dtype=torch.int32, shape=node.args[0].shape[:-2])
            return [self.tensor(aten.ne.Scalar, info, 0)]
        if name.startswith(_ITERATIVE):
            return [self.tensor(aten.logical_not.default, self.tensor(aten.isfinite.default, first))]
        if divides_integers(node) and node.args[1].kind is Kind.TENSOR:
            return [self.tensor(aten.eq.Scalar, node.args[1], 0)]
        if name in ("index", "index_put") and all(index.dtype is not torch.bool for index in values_in(node.args[1])):
            pairs = [(index, self.prim("size", first, dim)) for dim, index in enumerate(node.args[1]) if index]
            return [mask for index, length in pairs for mask in self.outside(index, length, from_end=True)]
        if name == "embedding":
            return self.outside(named["indices"], self.prim("size", first, 0), from_end=False)
        if name in ("take", "put"):
            return self.outside(named["index"], self.prim("numel", first), from_end=True)
        if "dim" in named and getattr(named.get("index"), "kind", None) is Kind.TENSOR and node.args[0].shape:
            return self.outside(named["index"], self.prim("size", first, named["dim"]), from_end=name == "index_fill")
        return []


def name_errors(block: Block) -> None:
    """Put a guard before each protected operator that checks its values, since its own error names no assumption."""
    nodes = []
    for node in block.nodes:
        for inner in node.blocks:
            name_errors(inner)
        if isinstance(node, Aten) and isinstance(node.location, Protected):
            writer = _Writer(node)
            for mask in writer.faults(node):
                writer.assume(writer.prim("eq", writer.count(mask), 0))
            nodes += writer.nodes
        nodes.append(node)
    block.nodes[:] = nodes


def _wanted(node: Node, block: Block, live: set[Value]) -> set[Value]:
    """The results of a block of `node` that the `live` values need."""
    pairs = zip(node.results, block.results, strict=True)
    return set(values_in([inner for outer, inner in pairs if outer in live or not isinstance(node, If)]))


class _Keeper:
    def __init__(self, root: Block, tested: Collection[Node]) -> None:
        self.tested = tested
        # The integers that come from the values of tensors.
        self.items: set[Value] = set()
        for node in walk(root):
            if isinstance(node, Prim) and (node.name.startswith("item") or self.items.intersection(data_read_by(node))):
                self.items.update(value for value in node.results if value.kind not in (Kind.TENSOR, Kind.TENSORS))
        # What the user's code reads at all, if only on one side of a branch or for its shape.
        self.read = set(values_in(root.results))
        self._note_reads(root)

    def _note_reads(self, block: Block) -> None:
        for node in reversed(block.nodes):
            if not isinstance(node, Mirror) and (has_effect(node) or self.read.intersection(node.results)):
                self.read.update(values_in(node.args))
                for inner in node.blocks:
                    self.read |= _wanted(node, inner, self.read)
                    self._note_reads(inner)

    def may_raise(self, node: Node) -> bool:
        if isinstance(node.location, Protected) or node in self.tested or checks_values(node):
            return True
        if isinstance(node, Call):
            inner = [each for program in node.programs for each in walk(program.forward)]
            return any(isinstance(each, Aten) and checks_values(each) for each in inner)
        indexes = any(value.kind is Kind.INT and value in self.items for value in values_in(node.args))
        is_lookup = isinstance(node, Aten) and not is_elementwise(node)
        return indexes and (is_lookup or getattr(node, "name", "") == "get")

    def block(self, block: Block, live: set[Value]) -> set[Value]:
        """`live` are the results that are sure to be read. All that is then sure to be read is added, and returned."""
        nodes = []
        for node in reversed(block.nodes):
            results = [value for value in node.results if value.kind not in (Kind.DTYPE, Kind.DEVICE)]
            if not isinstance(node, Call):
                results = [] if node.blocks or live.intersection(results) else results[:1]
            writer = _Writer(node)
            if results and self.may_raise(node):
                is_read = not self.read.isdisjoint(node.results) or isinstance(node, Call)
                # Such a primitive has a guard of its own. It is only TorchScript's compiler that must be told.
                is_mirrored = isinstance(node, Prim) and checks_values(node)
                for value in (value for value in results if value not in live and not (is_read and is_mirrored)):
                    writer.anchor(Guard if is_read else Anchor, value)
                    live.add(value)
            nodes += [*reversed(writer.nodes), node]
            if isinstance(node, If):
                then, orelse = (self.block(side, _wanted(node, side, live)) for side in node.blocks)
                live |= then & orelse
            elif node.blocks:
                live |= self.block(node.blocks[0], _wanted(node, node.blocks[0], live))
            if not isinstance(node, Mirror) and (has_effect(node) or live.intersection(node.results)):
                live.update(data_read_by(node))
        block.nodes[:] = nodes[::-1]
        return live


def keep_errors(block: Block, tested: Collection[Node] = ()) -> None:
    """Anchor each node that may raise and could be removed. `tested` are nodes that were run only to see if they do."""
    name_errors(block)
    _Keeper(block, tested).block(block, set(values_in(block.results)))


def protect(nodes: list[Node], assumption: str, *, catches_operators: bool) -> bool:
    """Mark what in `nodes` could raise into a handler that the recording leaves out. The result says if any could."""
    found = False
    for node in walk(Block(nodes=nodes)):
        if isinstance(node, Guard):
            could = node.mirrors_raise and (catches_operators or not isinstance(node, Mirror))
        elif isinstance(node, Prim):
            could = catches_operators and (node.name in ("size", "stride", "get") or node.name.startswith("item"))
        else:
            could = isinstance(node, Call) or (isinstance(node, Aten) and catches_operators)
        if could and not isinstance(node.location, Protected):
            node.location = Protected(node.location.file, node.location.line, assumption=assumption)
            if isinstance(node, Guard):
                node.message = f"{node.location.failure}: {node.message}"
        found |= could
    return found
