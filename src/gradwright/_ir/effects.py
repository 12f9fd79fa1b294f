"""What a node does besides computing its results."""

import torch

from .._torch_private.operators import schema
from .graph import Aten, Block, Call, Guard, Node, Prim, Value, values_in, walk
from .primitives import PRIMITIVES

# These update running statistics without saying so in their schemas.
_UPDATES_STATISTICS = frozenset(
    """batch_norm native_batch_norm instance_norm batch_norm_update_stats _batch_norm_impl_index cudnn_batch_norm
    miopen_batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts""".split()  # noqa: SIM905
)


def written(node: Node) -> list[Value]:
    """The values that `node` itself overwrites. Their views change too."""
    if isinstance(node, Aten):
        quiet = ("running_mean", "running_var") if node.name in _UPDATES_STATISTICS else ()
        pairs = zip(schema(node.op).formals, node.args, strict=True)
        stated = [arg for formal, arg in pairs if formal.written or formal.name in quiet]
        return list(values_in([*stated, *(node.args[position] for position in node.fills)]))
    if isinstance(node, Prim) and node.name == "mask_fill_":
        return [node.args[0]]
    return []


def is_random(node: Node) -> bool:
    if isinstance(node, Call):
        return any(draws(program.forward) for program in node.programs)
    if not isinstance(node, Aten) or torch.Tag.nondeterministic_seeded not in node.op.tags:
        return False
    return node.named.get("train") is not False and node.named.get("dropout_p") != 0


def draws(block: Block) -> bool:
    return any(map(is_random, walk(block)))


def has_effect(node: Node) -> bool:
    """Whether `node` must run even if nothing reads its results."""
    if isinstance(node, Guard | Call) or written(node) or is_random(node):
        return True
    if isinstance(node, Prim):
        return PRIMITIVES[node.name].writes
    if isinstance(node, Aten):
        return not node.results
    return any(has_effect(inner) for block in node.blocks for inner in block.nodes)
