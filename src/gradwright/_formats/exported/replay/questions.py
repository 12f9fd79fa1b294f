"""What a model asks about its tensors and autograd, beyond shapes. `torch.export` would fix the example's answers.

| The question | In the graph |
|---|---|
| `requires_grad`, and whether gradients are on | Asked when it runs |
| Strides, and whether two tensors are one | The example's answer, and a condition on the program's inputs |
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...._ir.graph import Block, If, Prim, Value, values_in, walk
from ...._ir.passes.variants import same_sides
from ...._ir.primitives import PRIMITIVES
from ...._torch_private import flags
from .attempts import Retry
from .numbers import Held, compute

if TYPE_CHECKING:
    from .replayer import Replayer

QUESTIONS = ("requires_grad", "grad_enabled", "is_contiguous", "stride", "is_same")


def requires_grad(tensor: torch.Tensor, example: bool) -> Held:
    return Held(flags.requires_grad(tensor, example), example)


def grad_enabled() -> Held:
    return Held(flags.grad_enabled(), True)


def any_needs_gradient(tensors: Sequence[torch.Tensor], example: bool = True) -> Any:
    """Whether autograd records an operator on `tensors`."""
    answers = [requires_grad(tensor, example) for tensor in {id(tensor): tensor for tensor in tensors}.values()]
    return compute("and", [grad_enabled(), functools.reduce(lambda a, b: compute("or", [a, b]), answers, False)])


def _is_idle(value: Value, root: Block) -> bool:
    """Whether `value` only picks between sides that give the same, as in `if not x.is_contiguous()`."""
    if any(value in values_in(block.results) for node in walk(root) for block in node.blocks):
        return False
    for node in (node for node in walk(root) if value in values_in(node.args)):
        if isinstance(node, Prim) and node.name == "not":
            if not _is_idle(node.results[0], root):
                return False
        elif not (isinstance(node, If) and same_sides(node)):
            return False
    return value not in values_in(root.results)


def answer(replayer: Replayer, node: Prim, args: list[Any]) -> Any:
    """To one of `QUESTIONS`."""
    name, notes = node.name, replayer.notes
    matters = not _is_idle(node.results[0], replayer.root)
    if name == "is_same":
        are_given = all(any(arg is replayer.values[param] for param in replayer.root.params) for arg in args)
        if matters and are_given and args[0] is not args[1] and not notes.asks_identity:
            # The inputs that are one tensor in the example must be one from the start.
            notes.asks_identity = True
            raise Retry
        return args[0] is args[1]
    if name in ("is_contiguous", "stride"):
        notes.asks_layout |= matters
        return PRIMITIVES[name].run(replayer.memory.at(args[0].place), *args[1:])
    # A file without autograd is made for the example's flags.
    is_open = matters and replayer.differentiable
    if name == "grad_enabled":
        found: Any = grad_enabled() if is_open and node.grad_mode is None else replayer.records(node)
    else:
        flow = replayer.flow(args[0])
        # The graph has no leaf where the model makes one.
        is_open = is_open and bool(flow) and not flow.reaches_own_leaf
        found = requires_grad(replayer.tensors(args[0]), flow.in_example) if is_open else flow.in_example
    if isinstance(found, Held):
        replayer.flags.add(node.results[0])
    return found
