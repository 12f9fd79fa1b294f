"""Second derivatives through a Function that a backward calls.

The call is replaced by its forward. Under `create_graph`, the outputs also get the Function's own gradient, by the
recipe in `portable.py`. That gradient has no exact derivative in general, so a third one raises.
"""

from dataclasses import replace
from typing import Any

import torch

from .._findings import codes
from .._findings.errors import Unsupported
from .._ir.graph import Aten, Block, Call, If, Kind, Node, Prim, Value, walk
from .._ir.passes.linearity import Degree, gradient_degrees
from .._ir.program import Program
from .._torch_private import Overload, schema
from .portable import plan as portable

aten = torch.ops.aten
THIRD = "third derivatives raise an error about hardsigmoid_backward, because backward calls a Function"


class _Writer:
    """Appends nodes in one grad mode."""

    def __init__(self, call: Call, nodes: list[Node], grad_mode: bool | None) -> None:
        self.where, self.nodes, self.grad_mode = call.location, nodes, grad_mode

    def aten(self, op: Overload, *args: Any) -> Value:
        """An in-place operator gives its first argument."""
        formals = schema(op).formals
        results = [] if formals[0].written else [Value(Kind.TENSOR)]
        complete = (*args, *(formal.default for formal in formals[len(args) :]))
        self.nodes.append(Aten(complete, results, self.where, op, grad_mode=self.grad_mode))
        first: Value = (results or args)[0]
        return first

    def prim(self, name: str, kind: Kind, *args: Any) -> Value:
        self.nodes.append(Prim(args, [result := Value(kind)], self.where, name, grad_mode=self.grad_mode))
        return result

    def inline(self, block: Block, args: list[Any]) -> list[Any]:
        copy = self._copy(block, dict(zip(block.params, args, strict=True)))
        self.nodes += copy.nodes
        return copy.results

    def _copy(self, block: Block, known: dict[Value, Any]) -> Block:
        def new(arg: Any) -> Any:
            if isinstance(arg, Value):
                return known[arg] if arg in known else known.setdefault(arg, replace(arg))
            return type(arg)(map(new, arg)) if isinstance(arg, tuple | list) else arg

        nodes = []
        for node in block.nodes:
            inner: Any = {key: self._copy(b, known) for key, b in vars(node).items() if isinstance(b, Block)}
            mode = None if inner else self.grad_mode
            nodes.append(replace(node, args=new(node.args), results=new(node.results), grad_mode=mode, **inner))
        return Block(new(block.params), nodes, new(block.results))


def _with_gradient(out: _Writer, plan: portable.Plan, args: list[Any], results: list[Any]) -> list[Value]:
    """`results` are those of forward."""
    program, count = plan.program, len(plan.program.outputs)
    outputs, grads = results[:count], [out.aten(aten.zeros_like.default, output) for output in results[:count]]
    flowing = [position for position, flows in enumerate(program.differentiable) if flows]
    probes = tuple(out.aten(aten.requires_grad_.default, grads[position]) for position in flowing)
    found = out.inline(program.backward, [*results[count:], *grads])
    # Each probe is among the results too, in case backward ignores it.
    pairs, zeros = [(probe, out.aten(aten.zeros_like.default, probe)) for probe in probes], []
    for arg, grad, degree in zip(args, found, gradient_degrees(program), strict=True):
        if degree is Degree.LINEAR:
            pairs.append((grad, out.aten(aten.expand_as.default, out.aten(aten.type_as.default, arg, grad), grad)))
        if degree is Degree.LINEAR and plan.higher is not portable.Higher.EXACT:
            nothing = out.aten(aten.slice.Tensor, out.aten(aten.unsqueeze.default, arg, 0), 0, 0, 0)
            once = out.aten(aten.hardsigmoid.default, out.aten(aten.clone.default, nothing))
            zeros.append(out.aten(aten.sum.default, once))
    ends, seeds = zip(*pairs, strict=True)
    terms = out.prim("gradients", Kind.TENSORS, ends, probes, seeds, True, True)
    for index, position in enumerate(flowing):
        term = out.prim("get", Kind.TENSOR, terms, index)
        for zero in zeros:
            term = out.aten(aten.add.Tensor, term, zero)
        result = out.aten(aten.copy_.default, out.aten(aten.empty_like.default, outputs[position]), term)
        out.aten(aten.copy_.default, out.prim("data", Kind.TENSOR, result), outputs[position])
        outputs[position] = result
    return outputs


def _plan(call: Call, order: int) -> portable.Plan:
    program = next((p for p in call.programs if all(flag for _, flag in p.needs)), call.programs[0])
    try:
        plan = portable.plan(program, 1)
    except Unsupported as refusal:
        reason = refusal.findings[0].message
    else:
        names = {getattr(node, "name", "").removesuffix("_") for node in walk(program.backward)}
        if any(node.grad_mode for node in walk(program.forward)) or names & {"scatter", "index_put"}:
            reason = f"the backward of {program.name} can't be transposed"
        elif order > 2 and plan.higher is not portable.Higher.EXACT:
            reason = f"{program.name} has no derivative of order {order - 1} there"
        else:
            return plan
    message = f"a derivative of order {order} passes through a Function inside a backward, and {reason}"
    raise Unsupported(codes.CONSTRUCT(message, call.location, help="Use torch operations there, or a lower order."))


def _expanded(block: Block, order: int) -> Block:
    nodes: list[Node] = []
    for node in block.nodes:
        if not isinstance(node, Call):
            inner: Any = {key: _expanded(b, order) for key, b in vars(node).items() if isinstance(b, Block)}
            nodes.append(replace(node, **inner))
            continue
        plan, out, then = _plan(node, order), _Writer(node, nodes, False), Block()
        pairs = zip(plan.program.inputs, node.args, strict=True)
        cut = [out.aten(aten.detach.default, arg) if value.kind is Kind.TENSOR else arg for value, arg in pairs]
        results = out.inline(plan.program.forward, cut)
        orelse = Block(results=results[: len(node.results)])
        then.results = _with_gradient(_Writer(node, then.nodes, True), plan, list(node.args), results)
        enabled = _Writer(node, nodes, None).prim("grad_enabled", Kind.BOOL)
        nodes.append(If((enabled,), node.results, node.location, then, orelse))
    return Block(block.params, nodes, block.results)


def twice_differentiable(program: Program, order: int) -> Program:
    """A program with the inputs and outputs of `program`, which has a `nested_call`. Raises `Unsupported`."""
    twin = program.with_calls
    if twin is None:
        message = f"the backward of {program.name} calls a Function, whose own backward is not recorded"
        raise Unsupported(codes.CONSTRUCT(message, program.nested_call, help="Use torch operations there, or order=1."))
    backward = _expanded(twin.backward, order)
    raises = any(isinstance(node, Aten) and node.name == "hardsigmoid" for node in walk(backward))
    return replace(twin, backward=backward, notes=(*twin.notes, *[THIRD] * raises))
