"""Gathers the nodes of a block into groups, each of which one kernel can compute.

A group is only an offer: generated code keeps its nodes too, and runs those when the tensors aren't like the example's.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable

from ...._ir.effects import has_effect
from ...._ir.graph import Block, Node, Prim, Value, used_in, uses, values_in, walk
from ...._ir.passes.aliases import Aliases
from .elementwise import Step, as_step
from .groups import Group, Member
from .reductions import as_reduction
from .sweeps import Sweep, all_written, as_sweep

# A group looks this many nodes past one that it can't take.
MAX_POSTPONED = 48


class _Scheduler:
    def __init__(self, block: Block, aliases: Aliases) -> None:
        self.aliases, self.reads = aliases, Counter(used_in(block))
        compared = (node for node in walk(block) if isinstance(node, Prim) and node.name == "is_same")
        self.exposed = list(values_in([block.results, [node.args for node in compared]]))
        self.members: dict[Node, Member | None] = {
            node: as_step(node) or as_reduction(node, self.reads) or as_sweep(node, block, aliases, self.reads)
            for node in block.nodes
        }
        # The stacks that a sweep has taken from further on.
        self.taken: set[Node] = set()

    def schedule(self, nodes: Iterable[Node]) -> list[Node | Group]:
        order: list[Node | Group] = []
        waiting = deque(nodes)
        while waiting:
            node, group = waiting.popleft(), Group()
            if node not in self.taken:
                order += self.grow(group, waiting) if self.join(group, node) else [node]
        return order

    def join(self, group: Group, node: Node) -> bool:
        member = self.members[node]
        if member is None:
            return group.answer(node)
        is_alias = isinstance(member, Step) and member.passes_through
        if is_alias and not (node.args[0] in group.levels and self.aliases.may_copy(node.results[0], self.exposed)):
            return False
        if not group.accepts(member, set(uses(node))):
            return False
        group.add(member)
        if isinstance(member, Sweep):
            self.taken.update(stack.node for stack in member.stacks)
        return True

    def grow(self, group: Group, waiting: deque[Node]) -> list[Node | Group]:
        """Moves what it can from `waiting` into `group`. Returns the group, after whatever was moved ahead of it."""
        ahead: list[Node] = []
        postponed: list[Node] = []
        # The results of the postponed nodes, and what they read.
        late: set[Value] = set()
        awaited: set[Value] = set()
        while waiting and len(postponed) < MAX_POSTPONED and not group.writes_inputs:
            node = waiting[0]
            if node not in self.taken:
                reads, writes, member = set(uses(node)), all_written(node), self.members[node]
                # A write may only touch the group's own tensors, unless it is the last thing that the group does.
                in_order = (
                    not postponed if isinstance(member, Sweep) and has_effect(node) else awaited.isdisjoint(writes)
                )
                if not (in_order and late.isdisjoint(reads) and self.join(group, node)):
                    is_free = late.isdisjoint(reads) and group.defined.isdisjoint(reads)
                    if writes or (has_effect(node) and not is_free):
                        break
                    if is_free and (has_effect(node) or not self.outweighs(member, group)):
                        ahead.append(node)
                    else:
                        postponed.append(node)
                        late.update(node.results)
                        awaited.update(reads)
            waiting.popleft()
        waiting.extendleft(reversed(postponed))
        inside = Counter(value for node in group.nodes for value in uses(node))
        results = (value for node in group.nodes for value in node.results)
        group.results = [value for value in results if self.reads[value] > inside[value]]
        return [*self.schedule(ahead), *([group] if self.is_worthwhile(group) else group.nodes)]

    @staticmethod
    def outweighs(member: Member | None, group: Group) -> bool:
        """Whether `member` had better start a group after this one, where it can be joined by what reads this one."""
        if isinstance(member, Step):
            return not member.passes_through and math.prod(member.target.shape) >= math.prod(group.shape)
        return member is not None

    @staticmethod
    def is_worthwhile(group: Group) -> bool:
        has_work = any(value not in group.dtypes for value in group.results) or group.writes_inputs
        return bool(group.steps and has_work)


def schedule(block: Block, aliases: Aliases) -> list[Node | Group]:
    """The nodes of `block` in an order that gives the same results, with those that can be fused in groups."""
    return _Scheduler(block, aliases).schedule(block.nodes)
