"""Runs a block of the IR under `torch.export`.

Ranks and dtypes are the example's. A decision on sizes is taken as in the example, and PyTorch guards it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...._findings.errors import GradwrightError, summary
from ...._findings.finding import Location
from ...._ir.graph import GUARD_PREFIX, Aten, Block, Call, Guard, If, Loop, Node, Prim, Value
from ...._objects.trees import leaves, tree_map
from ...._torch_private.tracing import assert_true, assert_viewable, example_of, is_certain, is_inequality
from . import control, loops, saving
from .attempts import Notes, Retry, unexportable
from .draws import Draw
from .flow import NEVER, Flow, joined
from .gradients import attach, refuse_tangent, with_gradient_of, without_gradient
from .memory import Content, Memory, Ref
from .numbers import Held, compute, hold
from .primitives import run_primitive
from .tensors import run_operator

MAX_STEPS = 50_000
# Whether these return a view or a copy depends on strides.
_SOMETIMES_VIEWS = frozenset(("reshape", "reshape_as", "flatten", "ravel", "contiguous"))


@dataclass(eq=False)
class Replayer:
    """Runs the nodes of the IR on PyTorch's fake tensors. A tensor is a `Ref`, or None for an absent one."""

    notes: Notes
    # Turns the call of a Function into its results.
    apply: Callable[["Replayer", Call, list[Any]], Sequence[Ref]] | None = None
    # Whether the graph will be differentiated when it runs, and whether autograd runs during the trace.
    differentiable: bool = False
    autograd_runs: bool = False
    # False where a graph can't keep state. Running statistics, which its results don't depend on, are then left out.
    keeps_state: bool = True
    grad_mode: bool = True
    # Whether a caller goes on using the block's arguments.
    lends: bool = True
    # The call of the Function that is being traced, if any.
    call: Call | None = None
    # In a side of a branch that runs in any case: whether eager would have taken it.
    taken: Held | None = None
    # There: what dropout takes its random numbers from.
    draw: Draw | None = None
    # Whether this is a backward that is being transposed, which can't give None in some calls only.
    transposes: bool = False
    memory: Memory = field(default_factory=Memory)
    values: dict[Value, Any] = field(default_factory=dict)
    # The outermost block.
    root: Block = field(default_factory=Block)
    steps: int = 0
    # Whether this is a side of a branch, or the body of a loop, that has a tracer of its own.
    nested: bool = False
    # The numbers that come from autograd's flags.
    flags: set[Value] = field(default_factory=set)
    sides_without_gradient: list[control.SideWithoutGradient] = field(default_factory=list)
    # By `id`: the tensors that have been checked for a tangent.
    without_tangent: dict[int, torch.Tensor] = field(default_factory=dict)

    def fresh(self, **changes: Any) -> "Replayer":
        """A tracer for another outermost block."""
        return replace(
            self, memory=Memory(), values={}, steps=0, sides_without_gradient=[], without_tangent={}, **changes
        )

    # Values.

    def flow(self, value: Any) -> Flow:
        """That of a tensor that is computed from all the tensors in `value`."""
        places = [ref.place for ref in leaves(value) if isinstance(ref, Ref) and not ref.place.cut]
        return joined(self.memory.contents[place.cell].flow for place in places)

    def matters(self, flow: Flow) -> bool:
        """Whether anything will ask for such a gradient."""
        return bool(flow) and (self.differentiable or self.autograd_runs)

    def tensors(self, value: Any, *, cut: bool = False) -> Any:
        """`value`, with each of its tensors as it is now."""

        def read(ref: Any) -> Any:
            if not isinstance(ref, Ref):
                return ref
            place = ref.place
            if ref.regained and not cut:
                raise unexportable("it gives a gradient to a detached tensor", ref.regained, "Clone that tensor first.")
            place.cell.read = True
            tensor = self.memory.values(place.cell, place.views)
            stops = (cut or place.cut) and self.matters(self.memory.contents[place.cell].flow)
            return without_gradient(tensor) if stops else tensor

        return tree_map(read, value)

    def refs(self, value: Any, flow: Flow = NEVER) -> Any:
        """`value`, with new memory for each of its tensors."""
        return tree_map(lambda leaf: self.memory.new(leaf, flow) if isinstance(leaf, torch.Tensor) else leaf, value)

    def read(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            return self.values[arg]
        return [self.read(item) for item in arg] if isinstance(arg, tuple | list) else arg

    def refuse_tangents(self, value: Any) -> None:
        """Forward mode must raise if it gets to a tensor in `value`, where the graph would not follow eager."""
        for ref in leaves(value) if self.differentiable else ():
            if (
                isinstance(ref, Ref)
                and self.flow(ref)
                and id(tensor := self.memory.values(ref.place.cell)) not in self.without_tangent
            ):
                self.without_tangent[id(tensor)] = tensor
                refuse_tangent(tensor)

    def keeping_gradient(self, old: Content, tensor: torch.Tensor) -> torch.Tensor:
        """What a write that autograd doesn't see leaves: the values of `tensor`, and the gradient of `old`."""
        if not self.matters(old.flow):
            return tensor
        tensor = without_gradient(tensor)
        if self.differentiable:
            refuse_tangent(old.tensor)
            tensor = with_gradient_of(old.tensor, tensor)
        return attach([tensor], [old.tensor], lambda _, grads: grads, [True])[0] if self.autograd_runs else tensor

    def write(self, node: Node, ref: Ref, tensor: torch.Tensor, flow: Flow, *, seen: bool, quiet: bool = False) -> None:
        """`seen` says whether autograd records it. A `quiet` one leaves the version of the tensor as it is."""
        place, cell = ref.place, ref.place.cell
        old = self.memory.contents[cell]
        if cell.frozen:
            raise unexportable(f"it overwrites {cell.frozen}", node.location, "Use an operator that isn't in-place.")
        if tensor.dtype is not old.tensor.dtype:
            raise unexportable("it writes through a view of another dtype", node.location)
        if place.cut and seen and self.matters(flow) and flow.in_example:
            ref.regained = node.location
        for count, view in enumerate(place.views):
            if view.name in _SOMETIMES_VIEWS:
                self.assume("the inputs have strides that make this reshaped tensor a view", node)
                base, made = (self.memory.values(cell, place.views[:end]) for end in (count, count + 1))
                assert_viewable(base, [-1] if view.name == "contiguous" else made.shape)
        seen = seen and not place.cut
        cell.written_at, cell.recorded = node.location, cell.recorded or seen
        tensor, versioned = self.memory.after_write(place, tensor), place.versioned and not quiet
        has_gradient = seen and (old.flow.in_example or flow.reach not in (0, cell.own))
        cell.needs_copy |= self.nested or has_gradient
        if cell.home is not None:
            saving.write_through(node, cell.home, tensor, versioned=versioned)
            self.memory.forget_views(cell)
            return
        saving.before_write(self, node, ref, tensor, versioned=versioned)
        if not seen:
            self.memory.contents[cell] = Content(self.keeping_gradient(old, tensor), old.flow)
        else:
            self.memory.contents[cell] = Content(tensor, flow | old.flow if tensor.is_floating_point() else old.flow)

    # Guards.

    def assume(self, text: str, node: Node) -> str:
        return self.notes.assume(self.call, text, node.location)

    def require(self, condition: Any, message: str) -> None:
        if self.taken is not None:
            condition = compute("or", [compute("not", [self.taken]), condition])
        if condition is not True:
            assert_true(hold(condition).tensor, message)

    def demand(self, condition: Any, text: str, where: Location, help: str) -> None:
        """A guard that the example itself may break. Then the model is refused, with `help`."""
        message = self.notes.assume(self.call, text, where)
        self.notes.refusals[message] = unexportable(f"it would have to assume that {text}", where, help).findings[0]
        self.require(condition, GUARD_PREFIX + message)

    def fix(self, number: Any, node: Node, text: str = "") -> Any:
        """The example's value of `number`, under a guard. `text` says what is assumed, with `{}` for that value."""
        example = number.example if isinstance(number, Held) else example_of(number)
        if example is None:
            raise unexportable("its course depends on the values in a tensor", node.location)
        if isinstance(number, Held):
            message = self.assume((text or "a number is {}").format(example), node)
            self.require(Held(number.tensor == example), GUARD_PREFIX + message)
        elif isinstance(number, torch.SymBool):
            holds = number if example else torch.sym_not(number)
            if not is_certain(holds) and text:
                self.assume(text.format(example), node)
            if is_inequality(holds):
                assert_true(
                    hold(holds).tensor,
                    GUARD_PREFIX + self.assume((text or "a size is as it was").format(example), node),
                )
            return bool(number)
        return example

    def _guard(self, node: Guard, condition: Any) -> None:
        if isinstance(condition, Held) or example_of(condition) is None or self.taken is not None:
            self.require(condition, node.failure)
        elif is_inequality(condition):
            assert_true(hold(condition).tensor, node.failure)
        elif not self.fix(condition, node):
            raise unexportable(f"it would always raise ({node.failure})", node.location)

    # Nodes.

    def run(self, block: Block, args: Sequence[Any]) -> list[Any]:
        """The results of an outermost block."""
        self.root = block
        return self.block(block, args)

    def block(self, block: Block, args: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.params, args, strict=True))
        for node in block.nodes:
            self.values.update(zip(node.results, self.node(node), strict=False))
        return [self.read(result) for result in block.results]

    def node(self, node: Node) -> Sequence[Any]:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise unexportable(f"it unrolls into more than {MAX_STEPS:,} operations", node.location)
        args = self.read(node.args)
        try:
            if isinstance(node, Aten):
                return run_operator(self, node, args)
            if isinstance(node, Prim):
                return [run_primitive(self, node, args)]
            if isinstance(node, If):
                return control.branch(self, node, args[0])
            if isinstance(node, Loop):
                return loops.loop(self, node, args)
            if isinstance(node, Call):
                assert self.apply is not None
                return self.apply(self, node, args)
            assert isinstance(node, Guard)
            self._guard(node, args[0])
        except GradwrightError:
            raise
        except Exception as error:
            if any(isinstance(arg, Held) and arg.example is not None for arg in leaves(args)):
                self.give_up(node)
            raise unexportable(summary(error), node.location) from error
        return []

    def is_fixed(self, node: Node) -> bool:
        return (type(node), node.location) in self.notes.fixed

    def give_up(self, node: Node) -> None:
        """Start over with `node` taken as in the example, unless it is already."""
        if not self.is_fixed(node):
            self.notes.fixed.add((type(node), node.location))
            raise Retry

    def records(self, node: Node) -> bool:
        return self.grad_mode if node.grad_mode is None else node.grad_mode
