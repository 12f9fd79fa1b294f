"""Gathers runs of elementwise operators into groups that one loop can compute.

A group is only an offer: generated code keeps its nodes too, and runs those when the tensors aren't like the example's.
"""

from collections import Counter
from dataclasses import dataclass, field

from ..._ir.effects import written
from ..._ir.graph import Aten, Block, Kind, Node, Value, used_in, uses, walk
from ..._passes.aliases import Aliases
from .elementwise import Step, as_step

MAX_INPUTS = 16
MAX_STEPS = 200


@dataclass(eq=False)
class Group:
    steps: list[Step] = field(default_factory=list)
    defined: set[Value] = field(default_factory=set)
    inputs: list[Value] = field(default_factory=list)
    # The values that are read after the group.
    results: list[Value] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [step.node for step in self.steps]

    @property
    def numbers(self) -> list[Value]:
        args = (arg for step in self.steps for arg, _ in step.operands.values())
        return list(dict.fromkeys(arg for arg in args if isinstance(arg, Value) and arg.kind is not Kind.TENSOR))

    def accepts(self, step: Step) -> bool:
        if step.in_place and step.target not in self.defined:
            return False
        if not self.steps:
            return True
        first = self.steps[0]
        alike = step.target.shape == first.target.shape and step.node.grad_mode == first.node.grad_mode
        small = len({*self.inputs, *step.tensors} - self.defined) <= MAX_INPUTS and len(self.steps) < MAX_STEPS
        return alike and small and not any(value in self.defined for value, _ in step.conditions)

    def add(self, step: Step) -> None:
        self.inputs += [t for t in dict.fromkeys(step.tensors) if t not in self.defined and t not in self.inputs]
        self.defined.add(step.target)
        self.steps.append(step)

    def spans(self) -> list[int]:
        """For each value whose shape matters, the inputs that decide it, as bits."""
        bits = {value: 1 << index for index, value in enumerate(self.inputs)}
        found = []
        for step in self.steps:
            found += [bits[value] for value in step.whole]
            bits[step.target] = sum({1 << i for t in step.tensors for i in range(len(self.inputs)) if bits[t] >> i & 1})
        everything = (1 << len(self.inputs)) - 1
        return sorted({*found, *(bits[value] for value in self.results)} - {everything})


def _passes_through(step: Step) -> bool:
    """Whether eager may return the very tensor that it was given."""
    is_cast = isinstance(step.node, Aten) and step.node.name in ("to", "type_as")
    return is_cast and step.tensors[0].dtype is step.target.dtype


def _writes(node: Node) -> bool:
    return any(written(inner) for inner in walk(Block(nodes=[node])))


def schedule(block: Block, aliases: Aliases) -> list[Node | Group]:
    """The nodes of `block` in an order that gives the same results, with runs replaced by groups."""
    order: list[Node | Group] = []
    group = Group()
    reads = Counter(used_in(block))

    def close() -> Group:
        inside = Counter(value for node in group.nodes for value in uses(node))
        targets = dict.fromkeys(step.target for step in group.steps)
        group.results = [value for value in targets if reads[value] > inside[value]]
        order.extend([group] if group.results else group.nodes)
        return Group()

    for node in block.nodes:
        step = as_step(node)
        if step and _passes_through(step) and (step.tensors[0] not in group.defined or aliases.is_written(step.target)):
            step = None
        if step and not group.accepts(step):
            group = close()
        if step and group.accepts(step):
            group.add(step)
            continue
        # Whatever neither reads the group's values nor changes its inputs can go first.
        if _writes(node) or group.defined.intersection(uses(node)):
            group = close()
        order.append(node)
    close()
    return order
