"""Tells whether two pieces of the IR compute the same: a Function's programs, or the two sides of a branch."""

from dataclasses import replace
from typing import Any

import torch

from ..graph import Aten, Block, If, Node, Value, free_values
from ..program import Program
from ..text import block_text, program_text
from .dead_code import prune, prune_program

# These change no value, and no shape.
_LAYOUT_ONLY = ("contiguous", "clone", "alias")


def covers(general: Program, special: Program, *, keep_saved: bool = True) -> bool:
    """Whether `special` is `general` without the gradients that it isn't asked for.

    With `keep_saved`, they must also save the same tensors, since overwriting one of those raises.
    """
    unneeded = {index for index, flag in special.needs if not flag}

    def text(program: Program) -> str:
        results = [None if index in unneeded else grad for index, grad in enumerate(program.backward.results)]
        backward = replace(program.backward, results=results)
        if unneeded >= program.tracked:
            backward.nodes = []
        trimmed = replace(program, backward=backward, needs=())
        if not keep_saved:
            trimmed.saved = (False,) * len(trimmed.saved)
        return program_text(prune_program(trimmed, keep_saved=not unneeded >= program.tracked))

    return text(general) == text(special)


def only_outputs(program: Program) -> Block:
    """Forward, without what it computes for backward alone."""
    return prune(replace(program.forward, results=program.outputs))


def same_outputs(first: Program, second: Program) -> bool:
    return block_text(only_outputs(first)) == block_text(only_outputs(second))


def same_sides(node: If) -> bool:
    """Whether both sides give the same values, perhaps in another layout."""

    def text(block: Block) -> str:
        same: dict[Value, Any] = {}

        def read(arg: Any) -> Any:
            if isinstance(arg, tuple | list):
                return tuple(map(read, arg))
            return same.get(arg, arg) if isinstance(arg, Value) else arg

        nodes: list[Node] = []
        for inner in block.nodes:
            if isinstance(inner, Aten) and inner.name in _LAYOUT_ONLY and inner.grad_mode is None:
                same[inner.results[0]] = read(inner.args[0])
            elif isinstance(inner, Aten) and inner.name == "view" and isinstance(inner.args[1], tuple | Value):
                nodes.append(replace(inner, args=read(inner.args), op=torch.ops.aten.reshape.default))
            else:
                nodes.append(replace(inner, args=read(inner.args)))
        return block_text(Block(free_values(node), nodes, list(read(block.results))))

    return text(node.then) == text(node.orelse)
