"""A group: nodes that one kernel computes, and the rules for what may join one."""

import enum
from dataclasses import dataclass, field

import torch

from ...._ir.graph import Kind, Node, Prim, Value
from .elementwise import Step
from .reductions import Reduction
from .sweeps import Sweep

MAX_INPUTS = 24
MAX_STEPS = 200
MAX_ROUTINES = 16

Member = Step | Reduction | Sweep


class Level(enum.IntEnum):
    """How many values a tensor has in a kernel: one, one for each row, or one for each element."""

    scalar = 0
    row = 1
    element = 2


@dataclass(eq=False)
class Group:
    members: list[Member] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    # The example's. It is empty while there are only scalars.
    shape: tuple[int, ...] = ()
    row_dims: tuple[int, ...] = ()
    sweep: Sweep | None = None
    # The tensors that later members may read.
    levels: dict[Value, Level] = field(default_factory=dict)
    # The answers to questions about those tensors' dtypes.
    dtypes: dict[Value, torch.dtype | None] = field(default_factory=dict)
    defined: set[Value] = field(default_factory=set)
    inputs: set[Value] = field(default_factory=set)
    # The values that are read after the group.
    results: list[Value] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        nested = ([m] if isinstance(m, Step) else m.steps if isinstance(m, Sweep) else [] for m in self.members)
        return [step for steps in nested for step in steps]

    @property
    def overwritten(self) -> list[Value]:
        """The inputs that its sweep updates as a whole."""
        return [value for value in self.sweep.updated if value not in self.defined] if self.sweep else []

    @property
    def writes_inputs(self) -> bool:
        return bool(self.sweep and (self.sweep.stored or self.overwritten))

    @property
    def conditions(self) -> list[tuple[Value, torch.dtype | None]]:
        """What generated code must check before it calls the kernel."""
        found = (pair for member in self.members if not isinstance(member, Reduction) for pair in member.conditions)
        return [(value, dtype) for value, dtype in dict.fromkeys(found) if value not in self.defined]

    @property
    def devices(self) -> list[torch.device]:
        """Those that its steps name. The kernel must run on each."""
        return list(dict.fromkeys(step.device for step in self.steps if step.device))

    def level_of(self, step: Step) -> Level:
        if not step.target.shape:
            return Level.scalar
        inside = max((self.levels[tensor] for tensor in step.tensors if tensor in self.levels), default=None)
        outside = [tensor for tensor in step.tensors if tensor not in self.levels]
        if inside is Level.row and all(set(tensor.shape[-len(self.row_dims) :]) <= {1} for tensor in outside):
            return Level.row
        return Level.element

    def is_over_rows(self, reduction: Reduction) -> bool:
        return reduction.is_over_rows and self.sweep is None and self.row_dims in ((), reduction.dims)

    def accepts(self, member: Member, reads: set[Value]) -> bool:
        """`reads` is all that `member` uses."""
        node = member.loop if isinstance(member, Sweep) else member.node
        if self.nodes and node.grad_mode != self.nodes[0].grad_mode:
            return False
        if any(value not in self.levels and value not in self.dtypes for value in reads & self.defined):
            return False
        if isinstance(member, Reduction):
            return self._accepts_reduction(member)
        steps = [member] if isinstance(member, Step) else member.steps
        tensors = {tensor for step in steps for tensor in step.tensors} - {
            step.target for step in steps if not step.in_place
        }
        everything = self.steps + steps
        if len(self.inputs | tensors - self.defined) > MAX_INPUTS or len(everything) > MAX_STEPS:
            return False
        if sum(len(step.routines) for step in everything) > MAX_ROUTINES:
            return False
        if any(self.dtypes.get(v, v.dtype) is not dtype for v, dtype in member.conditions if v in self.defined):
            return False
        return self._accepts_step(member) if isinstance(member, Step) else self._accepts_sweep(member)

    def _accepts_step(self, step: Step) -> bool:
        level = self.level_of(step)
        if step.in_place and self.levels.get(step.target) is not level:
            return False
        if level is Level.row:
            return len(step.whole) <= 1
        return level is Level.scalar or self.shape in ((), step.target.shape)

    def _accepts_reduction(self, reduction: Reduction) -> bool:
        if self.levels.get(reduction.source, Level.element) is not Level.element or len(self.inputs) >= MAX_INPUTS:
            return False
        if self.is_over_rows(reduction):
            return self.shape in ((), reduction.source.shape)
        return reduction.fold == "sum" and self.shape == reduction.source.shape

    def _accepts_sweep(self, sweep: Sweep) -> bool:
        if self.sweep or self.row_dims or not {self.shape} <= {(), *sweep.shapes}:
            return False
        # The counting is done before the kernel runs, and slices are taken from memory.
        needed_early = {part.base for part in sweep.slices.values()}
        needed_early |= {arg for node in sweep.counting for arg in node.args if isinstance(arg, Value)}
        needed_early |= {arg for arg in sweep.loop.args if isinstance(arg, Value) and arg.kind is not Kind.TENSOR}
        return self.defined.isdisjoint(needed_early)

    def add(self, member: Member) -> None:
        self.members.append(member)
        if isinstance(member, Step):
            level = self.level_of(member)
            self._note([member.node], member.tensors, member.target.shape if level is Level.element else ())
            self.levels[member.target] = level
        elif isinstance(member, Reduction):
            if self.is_over_rows(member):
                self.row_dims, self.levels[member.target] = member.dims, Level.row
            self._note([member.node], [member.source], member.source.shape)
        else:
            self.sweep = member
            self._note(member.nodes, [*member.tensors, *member.slices], *member.shapes)
            self.levels |= {carried.result: Level.element for carried in member.carried}

    def _note(self, nodes: list[Node], tensors: list[Value], shape: tuple[int, ...]) -> None:
        self.nodes += nodes
        self.inputs |= set(tensors) - self.defined
        self.defined.update(value for node in nodes for value in node.results)
        self.shape = self.shape or shape

    def answer(self, node: Node) -> bool:
        """Takes `node` in if it asks for the dtype of one of the group's tensors, which the kernel was made for."""
        if not (isinstance(node, Prim) and node.name == "dtype" and node.args[0] in self.levels):
            return False
        self._note([node], [], ())
        self.dtypes[node.results[0]] = node.args[0].dtype
        return True
