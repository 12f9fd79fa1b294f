"""Runs the IR in Python. This is the definition of what a block and a program mean."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch

from .._torch_private.operators import Overload, schema
from .constants import dtype_numbered
from .effects import written
from .graph import Aten, Block, Call, Guard, If, Kind, Loop, Node, Prim, Value, uses, values_in
from .primitives import PRIMITIVES
from .program import Program
from .units import Fused


class GuardFailed(RuntimeError):
    """An assumption of a recording doesn't hold for this call."""


def call_aten(op: Overload, args: Sequence[Any]) -> Any:
    formals = schema(op).formals
    positional = [arg for formal, arg in zip(formals, args, strict=True) if not formal.keyword_only]
    result = op(*positional, **{f.name: arg for f, arg in zip(formals, args, strict=True) if f.keyword_only})
    return dtype_numbered(result) if type(result) is int and schema(op).returns == ("ScalarType",) else result


class Evaluator:
    """Runs nodes over `values`. `before_write` sees each tensor that is about to be overwritten."""

    def __init__(
        self,
        values: MutableMapping[Value, Any] | None = None,
        before_write: Callable[[torch.Tensor], None] = lambda tensor: None,
        max_iterations: int | None = None,
    ) -> None:
        self.values = {} if values is None else values
        self.before_write = before_write
        self.max_iterations = max_iterations

    def read(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            return self.values[arg]
        return [self.read(item) for item in arg] if isinstance(arg, tuple | list) else arg

    def block(self, block: Block, args: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.params, args, strict=True))
        for node in block.nodes:
            self.values.update(zip(node.results, self.node(node), strict=False))
        return [self.read(result) for result in block.results]

    def outermost(self, block: Block, args: Sequence[Any]) -> list[Any]:
        """As `block`, but each value is dropped after its last use, as Python's variables are."""
        last = {value: node for node in block.nodes for value in (*node.results, *uses(node))}
        results = set(values_in(block.results))
        self.values.update(zip(block.params, args, strict=True))
        for node in block.nodes:
            self.values.update(zip(node.results, self.node(node), strict=False))
            for value in (*node.results, *uses(node)):
                if last[value] is node and value not in results:
                    self.values.pop(value, None)
        return [self.read(result) for result in block.results]

    def node(self, node: Node) -> Sequence[Any]:
        """The results of `node`."""
        if node.grad_mode is None:
            return self._run(node)
        with torch.set_grad_enabled(node.grad_mode):
            return self._run(node)

    def _run(self, node: Node) -> Sequence[Any]:
        args = self.read(node.args)
        for value in written(node):
            self.before_write(self.values[value])
        if isinstance(node, Aten):
            result = call_aten(node.op, args)
            return result if len(schema(node.op).returns) > 1 else [result]
        if isinstance(node, Prim):
            return [PRIMITIVES[node.name].run(*args)]
        if isinstance(node, If):
            return self.block(node.then if args[0] else node.orelse)
        if isinstance(node, Loop):
            return self._loop(node, args)
        if isinstance(node, Call):
            return apply(choose(node.programs, args), args, self)
        if isinstance(node, Fused):
            return Evaluator().block(node.unit.plain, [*args, *[None] * (len(node.unit.plain.params) - len(args))])
        assert isinstance(node, Guard)
        if not args[0]:
            raise GuardFailed(node.failure)
        return []

    def _loop(self, node: Loop, carried: list[Any]) -> list[Any]:
        count = 0
        while carried[0]:
            count += 1
            if self.max_iterations is not None and count > self.max_iterations:
                raise GuardFailed(f"the loop at {node.location.brief} does not end")
            carried = self.block(node.body, carried)
        return carried


def choose(programs: Sequence[Program], args: Sequence[Any]) -> Program:
    """The first of `programs` that holds for the `requires_grad` flags of `args`."""
    for program in programs:
        if all(args[index].requires_grad == flag for index, flag in program.needs):
            return program
    raise GuardFailed(f"{programs[0].name} was not recorded for these requires_grad flags")


def apply(program: Program, args: Sequence[Any], parent: Evaluator | None = None) -> tuple[torch.Tensor, ...]:
    """Run `program` as a Function, with autograd."""
    count = len(program.outputs)
    outer = parent or Evaluator()
    if program.opaque is not None:
        for value in (value for node in program.forward.nodes for value in written(node)):
            outer.before_write(args[program.inputs.index(value)])
        kinds = [value.kind for value in program.inputs]
        return tuple(
            program.opaque.run([torch.Size(a) if k is Kind.INTS else a for k, a in zip(kinds, args, strict=True)])
        )

    class Interpreted(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *_: Any) -> tuple[torch.Tensor, ...]:
            results = Evaluator(None, outer.before_write, outer.max_iterations).outermost(program.forward, args)
            outputs, residuals = results[:count], list(zip(results[count:], program.saved, strict=True))
            ctx.save_for_backward(*[value if saved else None for value, saved in residuals])
            ctx.kept = [None if saved else value for value, saved in residuals]
            ctx.mark_dirty(*[args[index] for index in sorted(program.dirty)])
            ctx.mark_non_differentiable(*[o for o, on in zip(outputs, program.differentiable, strict=True) if not on])
            ctx.set_materialize_grads(program.materialize_grads)
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            saved = ctx.saved_tensors if any(program.saved) else ctx.kept
            residuals = [a if flag else b for a, b, flag in zip(saved, ctx.kept, program.saved, strict=True)]
            return tuple(Evaluator().outermost(program.backward, [*residuals, *grads]))

    function: Any = Interpreted
    outputs: tuple[torch.Tensor, ...] = function.apply(
        *[arg if index in program.tracked else None for index, arg in enumerate(args)]
    )
    return outputs
