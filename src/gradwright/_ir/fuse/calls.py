"""Opens up the calls of Functions, so that their forward and backward can be fused with what is around them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..derive.residuals import free_in, needed_for
from ..graph import Block, Call, Node, Value
from ..passes.aliases import overwritten_inputs
from ..passes.variants import same_outputs
from ..program import Program
from ..typed.builder import Untyped, is_float, is_tensor
from ..typed.nodes import Inlined, Known
from ..typed.operators import aten, base_of
from .devices import Elsewhere, with_numbers_moved
from .in_place import out_of_place
from .specialise import Specialiser


@functools.lru_cache(maxsize=256)
def _pure_blocks(program: Program, device: torch.device) -> list[Block]:
    """Forward and backward. There are none if a tensor in them may be on another device."""
    blocks = (out_of_place(block, under_autograd=False) for block in (program.forward, program.backward))
    moved = [with_numbers_moved(block, device)[0] for block in blocks]
    return [] if any(Elsewhere(block, device).values for block in moved) else moved


@functools.lru_cache(maxsize=256)
def _can_open(programs: tuple[Program, ...]) -> bool:
    is_plain = not any(p.opaque or p.forward_only or p.nested_call or overwritten_inputs(p) for p in programs)
    return is_plain and len(programs[0].outputs) == 1 and all(same_outputs(programs[0], p) for p in programs[1:])


class Calls(Specialiser):
    def node(self, node: Node) -> None:
        if not isinstance(node, Call):
            return super().node(node)
        try:
            with self.typed.attempt():
                self.renamed[node.results[0]] = self._opened(node)
        except Untyped:
            self.typed.where = node.location
            self.keep(node)

    def _inside(self, block: Block, args: Sequence[Any], nodes: list[Node]) -> list[Any]:
        outer, self.renamed = self.renamed, dict(zip(block.params, args, strict=True))
        try:
            with self.strictly(nodes, in_function=True):
                self.nodes(block.nodes)
            return list(self.arg(tuple(block.results)))
        finally:
            self.renamed = outer

    def _opened(self, node: Call) -> Value:
        args, typed = self.arg(node.args), self.typed
        fitting = [p for p in node.programs if all((args[index] in self.active) == flag for index, flag in p.needs)]
        if (
            not (fitting and _can_open(node.programs))
            or self.is_volatile(node)
            or self.elsewhere.has(node.args)
            or not _pure_blocks(fitting[0], typed.device)
            or any(isinstance(a, tuple) for a in args)
        ):
            raise Untyped(f"{node.programs[0].name} is called as a whole")
        program, (forward, backward) = fitting[0], _pure_blocks(fitting[0], typed.device)
        steps: list[Any] = []
        output, *residuals = self._inside(forward, args, steps)
        tracked = [args[index] for index in sorted(program.tracked)]
        has_flow = (
            self.is_enabled(node)
            and program.differentiable[0]
            and is_float(output)
            and not self.inert.issuperset(tracked)
        )
        if not has_flow:
            return self._spliced(node, needed_for(steps, [output]), output)
        # Its result is a value of its own, and not one of those that it saves.
        steps.append(Known((output,), [typed.like(output)], node.location, aten.alias.default))
        result: Value = steps[-1].results[0]
        grads, later, grad = [None] * len(args), list[Node](), typed.like(result)
        if wanted := [index for index in program.tracked if args[index] in self.active]:
            found = self._inside(backward, [*residuals, grad], later)
            if any(found[index] is None for index in wanted):
                # Autograd would go on with an absent gradient, which a Function further up takes for zeros.
                raise Untyped(f"{program.name} gives no gradient to an input that needs one")
            grads = [found[index] if index in wanted else None for index in range(len(args))]
        later = needed_for(later, filter(None, grads))
        numbers = [value for value in free_in([*steps, *later]) if not is_tensor(value) and value not in args]
        saved = [
            value for value, is_saved in zip(residuals, program.saved, strict=True) if is_saved and is_tensor(value)
        ]
        self.inert.discard(result)
        self.note_flags([result], wanted, False)
        typed.where = node.location
        typed.add(
            Inlined(
                (*args, *numbers), [result], node.location, node.programs, steps, Block([grad], later, grads), saved
            )
        )
        return result

    def _spliced(self, call: Call, steps: list[Any], output: Value) -> Value:
        """A Function that no gradient flows through is just its forward."""
        renamed: dict[Value, Any] = {}
        given = [arg for arg in self.arg(call.args) if is_tensor(arg)]
        if base_of(output, {step.results[0]: step for step in steps}) in given and self.memory.is_exposed(
            call.results[0]
        ):
            raise Untyped("a Function returns its argument")
        for arg in given:
            renamed[arg] = arg if arg in self.inert else self.op(aten.detach.default, arg)
        outer, self.renamed = self.renamed, renamed
        try:
            for step in steps:
                step.args, self.typed.where = self.arg(step.args), step.location
                renamed[step.results[0]] = self.simplified(step, self.memory.is_exposed(call.results[0]))
            result: Value = self.arg(output)
        finally:
            self.renamed = outer
        return result
