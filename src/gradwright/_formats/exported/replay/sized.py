"""Branches on sizes that a graph can follow both ways, where a guard would tie it to the example's side."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...._findings.errors import GradwrightError
from ...._ir.facts import name_of
from ...._ir.graph import GUARD_PREFIX, Aten, Block, If, Kind, Prim, walk
from .numbers import NUMBER_PRIMITIVES, compute, hold

if TYPE_CHECKING:
    from .replayer import Replayer

_ON_SIZES = NUMBER_PRIMITIVES | {"size", "sizes", "get", "ints", "numel", "dim", "length", "same_ints"}


def _is_arithmetic(block: Block) -> bool:
    return all(isinstance(node, If) or (isinstance(node, Prim) and node.name in _ON_SIZES) for node in walk(block))


def joined_flags(replayer: Replayer, node: If, condition: torch.SymBool) -> list[Any] | None:
    """The results of a branch that only computes flags from sizes, as `and` and `or` do. None for any other."""
    if not all(value.kind is Kind.BOOL for value in node.results) or not all(map(_is_arithmetic, node.blocks)):
        return None
    try:
        sides = [replace(replayer, values=dict(replayer.values)).block(block) for block in node.blocks]
    except GradwrightError:
        # The condition may be what keeps a side from failing.
        return None
    if not all(isinstance(flag, bool | torch.SymBool) for side in sides for flag in side):
        return None

    def either(then: Any, orelse: Any) -> Any:
        if then is True or orelse is False:
            return compute("or" if then is True else "and", [condition, orelse if then is True else then])
        return compute("or", [compute("and", [condition, then]), compute("and", [compute("not", [condition]), orelse])])

    return list(map(either, *sides))


def padding_in(node: If) -> Aten | None:
    """The operator, if `node` pads a tensor with a constant on its first side and leaves it alone on the other."""
    pad = node.then.nodes[-1] if node.then.nodes else None
    if not isinstance(pad, Aten) or pad.name not in ("pad", "constant_pad_nd"):
        return None
    is_alone = node.then.results == pad.results and node.orelse.results == [pad.args[0]] and not node.orelse.nodes
    is_constant = pad.named.get("mode", "constant") == "constant"
    return pad if is_alone and is_constant and _is_arithmetic(Block(nodes=node.then.nodes[:-1])) else None


def always_padded(replayer: Replayer, node: If, pad: Aten, condition: torch.SymBool) -> list[Any] | None:
    """Pads in any case, which is the same wherever eager skips a padding of nothing. A guard sees to that."""
    if any(name_of(each) in ("is_contiguous", "stride", "is_same") for each in walk(replayer.root)):
        # The model could tell the copy from the tensor.
        return None
    replayer.block(Block(nodes=node.then.nodes[:-1]))
    is_idle = [hold(compute("eq", [amount, 0])) for amount in replayer.read(pad.args[1])]
    is_same = compute("or", [hold(condition), functools.reduce(lambda *two: compute("and", two), is_idle, True)])
    if is_same.example is not True:
        return None
    replayer.require(is_same, GUARD_PREFIX + replayer.assume("this is skipped only where it would pad nothing", node))
    return list(replayer.node(pad))
