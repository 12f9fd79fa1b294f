"""Works on a whole tensor, where a loop works on its chunks and joins the results.

A graph has a fixed number of chunks, which fixes their tensor's size. That number doesn't matter where the loop
treats each row on its own, as a chunked feed-forward layer does, or a ghost batch norm in evaluation.
"""

from dataclasses import replace
from typing import Any

import torch

from ..builder import substituted, with_blocks
from ..counting import appended_by, count_of, readers, without_appends
from ..effects import has_effect
from ..facts import is_elementwise, name_of
from ..graph import Aten, Block, Guard, Loop, Node, Prim, Value, values_in, walk
from .dead_code import prune

_SAME_FOR_A_CHUNK = ("dim", "dtype", "device")


def _mixed_dims(node: Aten, rank: int) -> range | None:
    """The dimensions of its first argument along which `node` mixes or tells apart items. None if that is unknown."""
    named = node.named
    if node.name == "linear":
        return range(rank - 1, rank)
    if node.name in ("layer_norm", "rms_norm") and isinstance(named["normalized_shape"], tuple):
        return range(rank - len(named["normalized_shape"]), rank)
    if node.name in ("softmax", "log_softmax") and type(named["dim"]) is int:
        return range(named["dim"] % rank, named["dim"] % rank + 1)
    is_batched_conv = node.name == f"conv{rank - 2}d"
    is_fixed_norm = node.name == "group_norm" or (node.name == "batch_norm" and named["training"] is False)
    if is_batched_conv or is_fixed_norm:
        return range(1, rank)
    return range(0) if node.name == "dropout" and named["train"] is False else None


def _is_row_wise(node: Node, rows: set[Value], dim: int, rank: int) -> bool:
    if not isinstance(node, Aten) or [len(value.shape) for value in node.results] != [rank]:
        return False
    if is_elementwise(node) and not has_effect(node):
        return all(value in rows or len(value.shape) < rank - dim for value in values_in(node.args))
    mixed = _mixed_dims(node, rank)
    return mixed is not None and dim not in mixed and rows.isdisjoint(values_in(node.args[1:]))


def _on_the_whole(loop: Loop, root: Block) -> tuple[list[Node], Aten, Value] | None:
    """The nodes that stand for `loop`, the `cat` of its results, and the tensor that is equal to that."""
    count, appended = count_of(loop), appended_by(loop, root)
    if count is None or appended is None or len(appended) != 1 or loop.args[count.position] != 0:
        return None
    makers: dict[Any, Any] = {value: node for node in walk(root) for value in node.results}
    ((position, item),), body = appended.items(), loop.body
    length, start, joins = (
        makers.get(count.stop),
        makers.get(loop.args[position]),
        readers(loop.results[position], root),
    )
    split = makers.get(length.args[0]) if length and name_of(length) == "length" else None
    if not (isinstance(split, Aten) and split.name in ("chunk", "split") and type(split.args[2]) is int):
        return None
    whole, rank = split.args[0], len(split.args[0].shape)
    dim, is_fixed = split.args[2] % rank, type(split.args[1]) is (int if split.name == "chunk" else tuple)
    join = joins[0] if len(joins) == 1 else None
    if not (isinstance(join, Aten) and join.name == "cat" and join.args[1] in (dim, dim - rank)):
        return None
    keeps_more = any(readers(result, root) for index, result in enumerate(loop.results) if index != position)
    if is_fixed or keeps_more or split.grad_mode is not None or start is None or start.args != ((),):
        return None
    counter, renamed, rows, nodes = body.params[count.position], dict[Value, Any](), set[Value](), list[Node]()
    for node in prune(Block(body.params, without_appends(body, appended), [item])).nodes:
        read = set(values_in(node.args))
        if name_of(node) == "get" and node.args == (split.results[0], counter):
            renamed[node.results[0]] = whole
            rows.add(node.results[0])
            continue
        is_harmless = isinstance(node, Guard) or not (has_effect(node) or node.blocks)
        is_alike = read.isdisjoint(rows) or (isinstance(node, Prim) and node.name in _SAME_FOR_A_CHUNK)
        if not (read.isdisjoint(body.params) and ((is_harmless and is_alike) or _is_row_wise(node, rows, dim, rank))):
            return None
        for value in () if is_alike else node.results:
            rows.add(value)
            renamed[value] = replace(value, shape=(*value.shape[:dim], whole.shape[dim], *value.shape[dim + 1 :]))
        results = [renamed.get(value, value) for value in node.results]
        nodes.append(replace(node, args=substituted(node.args, renamed), results=results))
    return (nodes, join, renamed[item]) if item in rows else None


def without_chunking(root: Block) -> Block:
    """Holds for the ranks of the example. It is `root` itself if that has no such loop."""
    changes: dict[Node, list[Node]] = {}
    for loop in (node for node in walk(root) if isinstance(node, Loop)):
        if (found := _on_the_whole(loop, root)) is not None:
            changes[loop], join, whole = found
            changes[join] = [replace(join, args=((whole,), 0), op=torch.ops.aten.cat.default)]

    def changed(block: Block) -> Block:
        nodes = [new for node in block.nodes for new in changes.get(node) or [with_blocks(node, changed)]]
        return Block(block.params, nodes, block.results)

    return prune(changed(root)) if changes else root
