"""Removes what no result needs. Nodes with an effect stay, and the block given is not changed."""

import itertools
from dataclasses import replace

from ..effects import has_effect
from ..graph import Aten, Block, If, Loop, Node, Value, used_in, uses, values_in
from ..program import Program
from .aliases import sources


def prune(block: Block) -> Block:
    live = set(values_in(block.results))
    kept = []
    for region, group in itertools.groupby(reversed(block.nodes), lambda node: node.region):
        nodes = list(group)
        if region is not None and any(has_effect(node) or live.intersection(node.results) for node in nodes):
            live.update(region.values)
        for node in nodes:
            if has_effect(node) or live.intersection(node.results):
                kept.append(_pruned(node, live))
                live.update(uses(kept[-1]))
    return Block(list(block.params), kept[::-1], list(block.results))


def _pruned(node: Node, live: set[Value]) -> Node:
    if isinstance(node, Loop):
        return replace(node, body=prune(node.body))
    if not isinstance(node, If):
        return node
    needed = [index for index, result in enumerate(node.results) if result in live]
    then, orelse = (prune(replace(block, results=[block.results[i] for i in needed])) for block in node.blocks)
    return replace(node, results=[node.results[i] for i in needed], then=then, orelse=orelse)


def without_unread_writes(block: Block) -> Block:
    """Also drops the writes to a tensor that is made here, and that nothing but those writes uses."""
    fresh = {value for node in block.nodes if isinstance(node, Aten) and not sources(node) for value in node.results}

    def only_writes(node: Node) -> bool:
        is_plain = isinstance(node, Aten) and node.name in ("detach_", "zero_", "fill_") and node.region is None
        return is_plain and node.args[0] in fresh

    read = set(used_in(replace(block, nodes=[node for node in block.nodes if not only_writes(node)])))
    read.update(value for node in block.nodes if only_writes(node) for value in values_in(node.args[1:]))
    return prune(replace(block, nodes=[n for n in block.nodes if not only_writes(n) or n.args[0] in read]))


def prune_program(program: Program, *, keep_saved: bool = True) -> Program:
    """Also drops unread residuals. Eager checks the version of every saved tensor, so by default those stay."""
    backward = prune(program.backward)
    read = set(used_in(backward))
    kept = [i for i, param in enumerate(program.residual_params) if param in read or (keep_saved and program.saved[i])]
    backward.params = [program.residual_params[i] for i in kept] + program.grad_params
    forward = prune(replace(program.forward, results=program.outputs + [program.residuals[i] for i in kept]))
    return replace(program, forward=forward, backward=backward, saved=tuple(program.saved[i] for i in kept))
