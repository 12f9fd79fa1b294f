"""Loops that run a number of times that is known when they start, and the lists that they fill."""

from dataclasses import dataclass
from typing import Any

from .graph import Aten, Block, Kind, Loop, Node, Prim, Value, values_in, walk


@dataclass(frozen=True)
class Count:
    """The carried value at `position` goes up by one, until it reaches `stop`, which `test` asks."""

    position: int
    stop: Any
    test: Prim


def _maker(body: Block, value: Any, name: str) -> Prim | None:
    return next((n for n in body.nodes if isinstance(n, Prim) and n.name == name and n.results == [value]), None)


def count_of(loop: Loop) -> Count | None:
    """None unless this is a `for` loop that never leaves early."""
    body = loop.body
    test = _maker(body, body.results[0], "gt") or _maker(body, body.results[0], "lt")
    if test is None:
        return None
    stop, counter = test.args[:: 1 if test.name == "gt" else -1]
    step = _maker(body, counter, "add")
    if step is None or step.args[0] not in body.params or step.args[1] != 1 or type(step.args[1]) is not int:
        return None
    position, inner = body.params.index(step.args[0]), {v for node in walk(body) for v in node.results}
    is_steady = stop not in inner and stop not in body.params
    return Count(position, stop, test) if is_steady and body.results[position] is counter else None


def readers(value: Value, root: Block) -> list[Node | Block]:
    blocks = [root, *(block for node in walk(root) for block in node.blocks)]
    nodes = [node for node in walk(root) if value in values_in(node.args)]
    return [*nodes, *(block for block in blocks if value in values_in(block.results))]


def is_only_joined(items: Value, root: Block) -> bool:
    return all(isinstance(node, Aten) and node.name in ("stack", "cat") for node in readers(items, root))


def appended_by(loop: Loop, root: Block) -> dict[int, Value] | None:
    """For each list that `loop` carries, the one tensor that an iteration appends.

    None unless nothing else is done with those lists than to join them afterwards.
    """
    body, found = loop.body, {}
    for position, param in enumerate(body.params):
        if param.kind is not Kind.TENSORS:
            continue
        concat = _maker(body, body.results[position], "concat")
        item = concat and _maker(body, concat.args[1], "tensors")
        if concat is None or item is None or concat.args[0] is not param or len(item.args[0]) != 1:
            return None
        is_joined = is_only_joined(loop.results[position], root)
        if not is_joined or readers(param, root) != [concat] or readers(concat.results[0], root) != [body]:
            return None
        found[position] = item.args[0][0]
    return found


def without_appends(body: Block, appended: dict[int, Value]) -> list[Node]:
    """The nodes of a loop's body, but for those that `appended_by` has found."""
    lists = [body.results[position] for position in appended]
    return [node for node in body.nodes if not any(value in lists for value in node.results)]
