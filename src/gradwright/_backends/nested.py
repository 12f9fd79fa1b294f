"""Second derivatives through a Function that a backward calls.

The call is replaced by its forward. Under `create_graph`, the outputs also get the Function's own gradient, by the
portable back end's transposition. That gradient has no exact derivative in general, so a third one raises.
"""

from dataclasses import replace
from typing import Any

import torch

from .._findings import codes
from .._findings.errors import Unsupported
from .._ir.builder import Builder, rewritten
from .._ir.facts import name_of
from .._ir.graph import Aten, Block, Call, If, Kind, Node, Value, walk
from .._ir.passes.transpose import by_autograd, sources_of
from .._ir.program import Program
from .portable import plan as portable

aten = torch.ops.aten
THIRD = "third derivatives raise an error about hardsigmoid_backward, because backward calls a Function"


def inline_forward(out: Builder, program: Program, call: Call) -> list[Any]:
    """Adds the forward of `program` on the detached arguments of `call`, and returns its results."""
    pairs = zip(program.inputs, call.args, strict=True)
    cut = [out.aten(aten.detach.default, arg) if value.kind is Kind.TENSOR else arg for value, arg in pairs]
    return out.inline(program.forward, cut)


def with_gradient(out: Builder, plan: portable.Plan, args: list[Any], results: list[Any]) -> list[Value]:
    """The outputs among `results`, which are those of forward, with the Function's gradient."""
    program, count = plan.program, len(plan.program.outputs)
    sources, outputs = sources_of(program), results[:count]
    inputs = [args[index] for index in sources]
    terms, zeros = out.inline(by_autograd(program, sources), [*inputs, *results[count:], *outputs]), []
    for tensor in inputs if plan.higher is not portable.Higher.EXACT else ():
        nothing = out.aten(aten.slice.Tensor, out.aten(aten.unsqueeze.default, tensor, 0), 0, 0, 0)
        once = out.aten(aten.hardsigmoid.default, out.aten(aten.clone.default, nothing))
        zeros.append(out.aten(aten.sum.default, once))
    flowing = [position for position, flows in enumerate(program.differentiable) if flows]
    for position, term in zip(flowing, terms, strict=True):
        for zero in zeros:
            term = out.aten(aten.add.Tensor, term, zero)
        result = out.aten(aten.copy_.default, out.aten(aten.empty_like.default, outputs[position]), term)
        out.aten(aten.copy_.default, out.prim("data", result), outputs[position])
        outputs[position] = result
    return outputs


def call_plan(call: Call, order: int) -> portable.Plan:
    """How to give `call` its gradient inside a backward. Raises `Unsupported`."""
    program = next((p for p in call.programs if all(flag for _, flag in p.needs)), call.programs[0])
    try:
        plan = portable.plan(program, 1)
    except Unsupported as refusal:
        reason = refusal.findings[0].message
    else:
        names = set(map(name_of, walk(program.backward)))
        if any(node.grad_mode for node in walk(program.forward)) or names & {"scatter", "index_put"}:
            reason = f"the backward of {program.name} can't be transposed"
        elif order > 2 and plan.higher is not portable.Higher.EXACT:
            reason = f"{program.name} has no derivative of order {order - 1} there"
        else:
            return plan
    message = f"a derivative of order {order} passes through a Function inside a backward, and {reason}"
    raise Unsupported(codes.CONSTRUCT(message, call.location, help="Use torch operations there, or a lower order."))


def _expanded(node: Node, order: int) -> list[Node]:
    """What takes the place of `node`, if it is a call."""
    if not isinstance(node, Call):
        return [node]
    plan, forward, choice = call_plan(node, order), Builder(node.location, False), Builder(node.location)
    results = inline_forward(forward, plan.program, node)
    then = Builder(node.location, True).block(lambda out: with_gradient(out, plan, list(node.args), results))
    orelse = Block(results=results[: len(node.results)])
    choice.add(If((choice.prim("grad_enabled"),), node.results, node.location, then, orelse))
    return forward.nodes + choice.nodes


def twice_differentiable(program: Program, order: int) -> Program:
    """A program with the inputs and outputs of `program`, which has a `nested_call`. Raises `Unsupported`."""
    twin = program.with_calls
    if twin is None:
        message = f"the backward of {program.name} calls a Function, whose own backward is not recorded"
        raise Unsupported(codes.CONSTRUCT(message, program.nested_call, help="Use torch operations there, or order=1."))
    backward = rewritten(twin.backward, lambda node: _expanded(node, order))
    raises = any(isinstance(node, Aten) and node.name == "hardsigmoid" for node in walk(backward))
    return replace(twin, backward=backward, notes=(*twin.notes, THIRD) if raises else twin.notes)
