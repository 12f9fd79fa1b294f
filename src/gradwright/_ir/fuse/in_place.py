"""Replaces in-place operators by their plain forms, where the tensor has no other name."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from ..._torch_private.operators import Overload, overloads, schema
from ..builder import Builder, substituted, with_blocks
from ..effects import is_random
from ..facts import asks_metadata, data_read_by, is_elementwise, name_of
from ..graph import Aten, Block, Call, Guard, Loop, Node, Prim, Value, values_in
from ..passes.aliases import overwritten_by
from .memory import shared

aten = torch.ops.aten
# Overwriting what autograd has saved must still raise.
_SAVE_NO_ARGUMENT = frozenset("add sub rsub neg clone eq ne lt le gt ge masked_fill mask_fill stack cat".split())  # noqa: SIM905
_SAVE_NO_RESULT = _SAVE_NO_ARGUMENT | frozenset(
    """mul abs clamp round floor where linear matmul mm conv1d conv2d conv3d batch_norm zeros ones full zeros_like
    ones_like full_like new_zeros""".split()  # noqa: SIM905
)


def _plain_form(node: Node) -> Overload | None:
    if isinstance(node, Prim):
        fits = (
            node.name == "mask_fill_" and node.args[1].dtype is torch.bool and node.args[1].shape == node.args[0].shape
        )
        return aten.masked_fill.Scalar if fits else None
    if not isinstance(node, Aten) or not node.name.endswith("_") or node.results or is_random(node):
        return None
    kinds = [formal.type for formal in schema(node.op).formals]
    found = (op for op in overloads(name_of(node)) if [formal.type for formal in schema(op).formals] == kinds)
    op = next(found, None)
    return op if op is not None and is_elementwise(replace(node, op=op)) else None


class _Survey:
    def __init__(self, root: Block, under_autograd: bool) -> None:
        self.under_autograd = under_autograd
        self.makers: dict[Value, tuple[Node, Block]] = {}
        # Each use of a value in order, with its block, and the block around that if it is a loop's body.
        self.uses: dict[Value, list[tuple[Node, Block, Block | None]]] = defaultdict(list)
        self.renamed_elsewhere: set[Value] = set()
        self._visit(root, None)

    def _visit(self, block: Block, around: Block | None) -> None:
        for node in block.nodes:
            self.makers.update(dict.fromkeys(node.results, (node, block)))
            for value in dict.fromkeys(values_in(node.args)):
                self.uses[value].append((node, block, around))
            self.renamed_elsewhere.update(
                values_in(node.args)
                if node.blocks
                else shared(node)
                if node.results and not asks_metadata(node)
                else ()
            )
            for inner in node.blocks:
                self.renamed_elsewhere.update(values_in(inner.results))
                self._visit(inner, block if isinstance(node, Loop) else None)

    def is_eligible(self, value: Value) -> bool:
        maker, home = self.makers.get(value, (None, None))
        if not isinstance(maker, Aten | Call) or shared(maker) or value.dtype is None:
            return False
        uses = self.uses[value]
        writes = [index for index, (node, _, _) in enumerate(uses) if value in overwritten_by(node)]
        if not writes:
            return False
        for node, block, around in map(uses.__getitem__, writes):
            if home not in (block, around) or _plain_form(node) is None or node.grad_mode != maker.grad_mode:
                return False
        last_block = uses[writes[-1]][1]
        # Once the last write is over, the tensor may get other names.
        before = [node for index, (node, block, _) in enumerate(uses) if index < writes[-1] or block is not home]
        if any(
            value in (values_in(node.args) if node.blocks else shared(node))
            for node in before
            if node.results and not asks_metadata(node)
        ):
            return False
        if value in self.renamed_elsewhere and (last_block is not home or any(node.blocks for node, _, _ in uses)):
            return False
        if not self.under_autograd:
            return True
        return name_of(maker) in _SAVE_NO_RESULT and all(
            name_of(n) in _SAVE_NO_ARGUMENT or value not in data_read_by(n) for n in before
        )


def _rewritten(block: Block, eligible: set[Value], current: dict[Value, Any]) -> Block:
    nodes: list[Node] = []
    for node in block.nodes:
        targets = [value for value in overwritten_by(node) if value in eligible]
        node = replace(node, args=substituted(node.args, current))
        if targets:
            nodes += _plain(node, targets[0], current)
        elif isinstance(node, Loop):
            written = (value for inner in node.body.nodes for value in overwritten_by(inner))
            own = {value for inner in node.body.nodes for value in inner.results}
            carried = [value for value in dict.fromkeys(written) if value in eligible and value not in own]
            params, results = [replace(value) for value in carried], [replace(value) for value in carried]
            body = Block(node.body.params + params, node.body.nodes, node.body.results + carried)
            body = _rewritten(body, eligible, current | dict(zip(carried, params, strict=True)))
            nodes.append(
                replace(
                    node, args=(*node.args, *substituted(carried, current)), results=node.results + results, body=body
                )
            )
            current.update(zip(carried, results, strict=True))
        else:
            nodes.append(with_blocks(node, lambda inner: _rewritten(inner, eligible, dict(current))))
    return Block(block.params, nodes, substituted(block.results, current))


def _plain(node: Node, target: Value, current: dict[Value, Any]) -> list[Node]:
    """Unlike the in-place form, the plain one may broadcast and promote its first argument."""
    out, op, old = Builder(node.location, node.grad_mode), _plain_form(node), node.args[0]
    assert op is not None
    new = out.aten(op, *node.args)
    given = [arg for arg in values_in(node.args) if arg.dtype is not None]
    new.dtype, new.shape = target.dtype, target.shape
    for other in [new, *(given[1:] if isinstance(node, Prim) else ())] if len(given) > 1 else ():
        same = out.prim("same_ints", out.prim("sizes", other), out.prim("sizes", old))
        out.add(Guard((same,), [], node.location, f"an in-place operator keeps its shape ({node.location.brief})"))
    current[target] = out.aten(aten.type_as.default, new, old)
    current[target].dtype, current[target].shape, current[target].name = target.dtype, target.shape, target.name
    return out.nodes


def out_of_place(root: Block, *, under_autograd: bool) -> Block:
    survey = _Survey(root, under_autograd)
    eligible = set(filter(survey.is_eligible, list(survey.makers)))
    return _rewritten(root, eligible, {}) if eligible else root
