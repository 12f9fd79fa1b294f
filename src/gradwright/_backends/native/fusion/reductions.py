"""The reductions that a kernel can hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...._ir.graph import Aten, Node, Value
from ...._torch_private.operators import schema
from .elementwise import FLOATS

_FOLDS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min", "max": "max", "min": "min"}


@dataclass
class Reduction:
    node: Aten
    source: Value
    target: Value
    # None at all stands for every dimension.
    dims: tuple[int, ...]
    keepdim: bool

    @property
    def fold(self) -> str:
        return _FOLDS[self.node.name]

    @property
    def is_mean(self) -> bool:
        return self.node.name == "mean"

    @property
    def is_over_rows(self) -> bool:
        """Whether it takes the last dimensions and keeps them. The kernel can then go on to use its result."""
        rank = len(self.source.shape)
        last = list(range(rank - len(self.dims), rank))
        return self.keepdim and bool(self.dims) and sorted(dim % rank for dim in self.dims) == last


def as_reduction(node: Node, reads: Mapping[Value, int]) -> Reduction | None:
    """None if `node` can't be part of a kernel. `reads` counts the uses of each value."""
    if not isinstance(node, Aten) or node.name not in _FOLDS or any(f.is_out for f in schema(node.op).formals):
        return None
    args = node.named
    source, dims = args["self"], args.get("dim") or ()
    if isinstance(args.get("dim"), int):
        dims = (args["dim"],)
    if args.keys() - {"self", "dim", "keepdim", "dtype"} or args.get("dtype") is not None:
        return None
    if not isinstance(dims, tuple) or not all(isinstance(item, int) for item in (*dims, args.get("keepdim", False))):
        return None
    # The second result of `max` is the indices.
    if source.dtype not in FLOATS or not source.shape or any(reads.get(value) for value in node.results[1:]):
        return None
    reduction = Reduction(node, source, node.results[0], dims, args.get("keepdim", False))
    return reduction if reduction.fold == "sum" or reduction.is_over_rows else None
