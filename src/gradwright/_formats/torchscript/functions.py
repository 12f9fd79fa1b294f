"""Writes a lowered Function as a TorchScript function from its varying arguments to a tuple of tensors."""

import torch

from ..._backends.choice import Lowered
from ..._backends.native.libraries import loading
from ..._backends.native.libraries.library import Library
from ..._backends.portable.plan import Higher, Plan
from ..._findings.text import Lines
from ..._ir.graph import Aten, Kind, Value, values_in
from ..._ir.program import Opaque, Program
from ..._ir.text import Names, identifier
from .blocks import BlockWriter
from .python import define_python
from .short_form import short_form
from .source import TYPES, Namespace, assuming, tuple_of


def _header(name: str, params: list[Value], names: Names, returns: str) -> str:
    return f"def {name}({', '.join(f'{names[value]}: {TYPES[value.kind]}' for value in params)}) -> {returns}:"


def _returns(program: Program) -> str:
    return f"Tuple[{', '.join(['Tensor'] * len(program.outputs))}]"


class _BackwardWriter(BlockWriter):
    def adjust(self, node: Aten, args: list[str]) -> None:
        name, named = node.name.removesuffix("_"), node.named
        if name == "scatter" and "src" in named and "reduce" not in named:
            args[3] = f"helpers.last_scattered({', '.join(args[:4])})"
        by_number = any(index.dtype is not torch.bool for index in values_in(named.get("indices")))
        if name == "index_put" and by_number and named["accumulate"] is False:
            args[2] = f"helpers.last_put({', '.join(args[:3])})"


def _backward(plan: Plan, flowing: list[int], space: Namespace) -> str:
    name, out, names = space.unique(f"{identifier(plan.program.name)}_backward"), Lines("    "), Names()
    block = plan.program.backward
    with out.nested(_header(name, block.params, names, "List[Tensor]")):
        writer = _BackwardWriter(out, names)
        writer.nodes(block)
        out.add(f"return {writer.arg(tuple(block.results[index] for index in flowing), 'List[Tensor]')}")
    space.define(name, str(out))
    return name


def _sharing(plan: Plan, value: Value, tensor: str, names: Names) -> list[str]:
    """Lists that have `tensor`, which is what the caller has for `value`, if forward has saved that."""
    return [
        f"[{tensor}]" if saved is value else f"helpers.if_shared({names[saved]}, {names[value]}, {tensor})"
        for saved, other in plan.watched
        if other is value
    ]


def _joined(lists: list[str]) -> str:
    return " + ".join(lists) or "annotate(List[Tensor], [])"


def _watched(plan: Plan, given: Names, names: Names) -> str:
    """The tensors that the backward of every output must keep an eye on."""
    program, lists = plan.program, []
    for index, value in enumerate(program.inputs):
        sharing = _sharing(plan, value, given[value], names)
        if not sharing and index in plan.read_inputs and plan.higher is not Higher.EXACT:
            # It is kept on ctx, where it may be overwritten. A second derivative must still find it.
            sharing = [f"[helpers.none_of({given[value]}).clone()]"]
        lists += sharing
    for index, (value, flows) in enumerate(zip(program.outputs, program.differentiable, strict=True)):
        if not flows:
            lists += _sharing(plan, value, f"output{index}", names)
    return _joined(lists)


def _attach_gradient(plan: Plan, given: Names, names: Names, out: Lines, space: Namespace) -> None:
    """Replace each differentiable `output<i>` by a tensor with its values and the Function's gradient."""
    program = plan.program
    flowing = [index for index, grad in enumerate(program.backward.results) if grad is not None]
    carriers = [index for index, flows in enumerate(program.differentiable) if flows]
    backward, inputs = _backward(plan, flowing, space), [given[program.inputs[index]] for index in flowing]
    residuals = [names[value] + ".clone()" * (index in plan.copied) for index, value in enumerate(program.residuals)]
    out.add(f"probes = [{', '.join(f'helpers.probe(output{index})' for index in carriers)}]")

    def call(residuals: list[str], grad: str) -> str:
        grads = [
            grad.format(carriers.index(i)) if i in carriers else f"torch.zeros_like(output{i})"
            for i in range(len(program.outputs))
        ]
        return f"{backward}({', '.join(residuals + grads)})"

    once = str(plan.higher is Higher.RAISES)
    if plan.higher is Higher.SECOND:
        leaves = {program.inputs[flowing[0]]: "leaf", program.outputs[carriers[0]]: "output_leaf"}
        out.add(*(f"{leaf} = {names[value]}.detach().requires_grad_()" for value, leaf in leaves.items()))
        slope = call([leaves.get(value, names[value]) for value in program.residuals], "torch.ones_like(output_leaf)")
        out.add(f"curve = helpers.curvature({slope}[0], leaf, output_leaf)")
        once = "curve.dtype == torch.bool"
    sources = f"annotate(List[Tensor], [{', '.join(inputs)}])"
    out.add(f"terms = helpers.transpose({sources}, {call(residuals, 'probes[{}]')}, probes)")
    if plan.higher is Higher.SECOND:
        out.add(f"terms[0] = helpers.bend(terms[0], {inputs[0]}, curve)")
    for number, index in enumerate(carriers):
        out.add(f"output{index} = helpers.carrying(terms[{number}], output{index}, {once}, watched)")


def _portable(plan: Plan, space: Namespace) -> str:
    program = plan.program
    name, out, names, given = space.unique(identifier(program.name)), Lines("    "), Names(), Names()
    for index, value in enumerate(program.inputs):
        given.assign(value, f"input{index}")
    with out.nested(_header(name, program.inputs, given, _returns(program))):
        tracked = ", ".join(f"input{index}" for index in sorted(program.tracked))
        out.add(f"helpers.refuse_transforms(annotate(List[Tensor], [{tracked}]))")
        out.add(*(f"{names[v]} = {given[v]}" + ".detach()" * (v.kind is Kind.TENSOR) for v in program.inputs))
        BlockWriter(out, names).nodes(program.forward)
        out.add(*(f"output{index} = {names[value]}" for index, value in enumerate(program.outputs)))
        if program.tracked and any(program.differentiable):
            needed = " or ".join(f"input{index}.requires_grad" for index in sorted(program.tracked))
            with out.nested(f"if torch.is_grad_enabled() and ({needed}):"):
                out.add(f"watched = {_watched(plan, given, names)}")
                short = short_form(plan, given, names, space)
                if short is None:
                    _attach_gradient(plan, given, names, out, space)
                else:
                    position, call = short
                    out.add(f"short = {call}")
                    with out.nested("if short is None:"):
                        _attach_gradient(plan, given, names, out, space)
                    with out.nested("else:"):
                        once = plan.higher is Higher.RAISES
                        out.add(f"output{position} = helpers.carrying(short, output{position}, {once}, watched)")
                for index, value in enumerate(program.outputs):
                    if program.differentiable[index] and (own := _sharing(plan, value, f"output{index}", names)):
                        out.add(f"helpers.watch_own({_joined(own)})")
        out.add(f"return {tuple_of(f'output{index}' for index in range(len(program.outputs)))}")
    space.define(name, str(out))
    return name


def define_function(lowered: Lowered, space: Namespace) -> str:
    """The name of a function in `space` that picks the program for the inputs' `requires_grad` flags, and runs it."""
    first = lowered.parts[0][0]
    name, out, names = space.unique(f"{identifier(first.name)}_apply"), Lines("    "), Names()
    args = ", ".join(names[value] for value in first.inputs)
    with out.nested(_header(name, first.inputs, names, _returns(first))):
        BlockWriter(out, names).refuse_autocast(first.inputs)
        for program, part in lowered.parts:
            if isinstance(part, Library):
                loading.load(part)
                call = f"torch.ops.gradwright.{part.operator}({args})"
                call = tuple_of([call]) if len(program.outputs) == 1 else call
            elif isinstance(part, Opaque):
                call = f"{define_python(program, part, space)}({args})"
            else:
                call = f"{_portable(part, space)}({args})"
            tests = [f"{'' if flag else 'not '}{names[first.inputs[i]]}.requires_grad" for i, flag in program.needs]
            if program is not lowered.parts[-1][0]:
                with out.nested(f"if {' and '.join(tests) or True}:"):
                    out.add(f"return {call}")
                continue
            if tests:
                message = assuming(f"the inputs of {first.name} have one of the recorded sets of requires_grad flags")
                out.add(f"helpers.guard({' and '.join(tests)}, {message})")
            out.add(f"return {call}")
    space.define(name, str(out))
    return name
