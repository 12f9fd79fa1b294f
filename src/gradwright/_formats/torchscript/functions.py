"""Writes a lowered Function as a TorchScript function from its varying arguments to a tuple of tensors."""

from dataclasses import replace

from ..._backends.choice import Lowered
from ..._backends.native.libraries import loading
from ..._backends.native.libraries.library import Library
from ..._backends.portable.plan import Higher, Plan
from ..._findings.text import Lines
from ..._ir.graph import Block, Kind, Value
from ..._ir.passes.transpose import by_autograd, short_form, sources_of
from ..._ir.program import Opaque, Program
from ..._ir.text import Names, identifier
from .blocks import BlockWriter
from .python import define_python
from .source import TYPES, Namespace, assuming, tuple_of


def _header(name: str, params: list[Value], names: Names, returns: str) -> str:
    return f"def {name}({', '.join(f'{names[value]}: {TYPES[value.kind]}' for value in params)}) -> {returns}:"


def _returns(program: Program) -> str:
    return f"Tuple[{', '.join(['Tensor'] * len(program.outputs))}]"


def _define_block(stem: str, block: Block, space: Namespace) -> str:
    """The name of a new function in `space` that runs `block`, and returns its results as a tuple."""
    name, out, names = space.unique(stem), Lines("    "), Names()
    returns = f"Tuple[{', '.join(TYPES[value.kind] for value in block.results)}]"
    with out.nested(_header(name, block.params, names, returns)):
        BlockWriter(out, names).nodes(block)
        out.add(f"return {tuple_of(names[value] for value in block.results)}")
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


def _add_curvature(plan: Plan, given: Names, names: Names, out: Lines, space: Namespace) -> None:
    """Gives the one term of an elementwise Function its second derivative, which is left in `curve`."""
    program, position = plan.program, plan.program.differentiable.index(True)
    (source,) = sources_of(program)
    slope_only = replace(program.backward, results=[program.backward.results[source]])
    slope = _define_block(f"{identifier(program.name)}_slope", slope_only, space)
    leaves = {program.inputs[source]: "leaf", program.outputs[position]: "output_leaf"}
    out.add(*(f"{leaf} = {names[value]}.detach().requires_grad_()" for value, leaf in leaves.items()))
    args = [leaves.get(value, names[value]) for value in program.residuals]
    args += [f"torch.{'ones' if i == position else 'zeros'}_like(output{i})" for i in range(len(program.outputs))]
    out.add(f"curve = helpers.curvature({slope}({', '.join(args)})[0], leaf, output_leaf)")
    out.add(f"term{position} = helpers.bend(term{position}, {given[program.inputs[source]]}, curve)")


def _attach_gradient(plan: Plan, given: Names, names: Names, out: Lines, space: Namespace) -> None:
    """Replaces each differentiable `output<i>` by a tensor with its values and the Function's gradient."""
    program, sources = plan.program, sources_of(plan.program)
    flowing = [index for index, flows in enumerate(program.differentiable) if flows]
    terms = tuple_of(f"term{index}" for index in flowing)

    def call(kind: str, block: Block, copied: frozenset[int]) -> str:
        args = [given[program.inputs[index]] for index in sources]
        args += [f"{names[v]}.clone()" if i in copied else names[v] for i, v in enumerate(program.residuals)]
        args += [f"output{index}" for index in range(len(program.outputs))]
        return f"{_define_block(f'{identifier(program.name)}_{kind}', block, space)}({', '.join(args)})"

    general = f"{terms} = {call('transposed', by_autograd(program, sources), plan.copied)}"
    if short := short_form(program, sources):
        out.add(f"term{flowing[0]}, usable = {call('short', short.block, plan.copied & short.kept)}")
        with out.nested("if not usable:"):
            out.add(general)
    else:
        out.add(general)
    once = str(plan.higher is Higher.RAISES)
    if plan.higher is Higher.SECOND:
        _add_curvature(plan, given, names, out, space)
        once = "curve.dtype == torch.bool"
    out.add(f"watched = {_watched(plan, given, names)}")
    for index in flowing:
        out.add(f"output{index} = helpers.carrying(term{index}, output{index}, {once}, watched)")


def _portable(plan: Plan, space: Namespace) -> str:
    program = plan.program
    name, out, names, given = space.unique(identifier(program.name)), Lines("    "), Names(), Names()
    for index, value in enumerate(program.inputs):
        given.assign(value, f"input{index}")
    with out.nested(_header(name, program.inputs, given, _returns(program))):
        tracked = ", ".join(f"input{index}" for index in sorted(program.tracked))
        out.add(f"helpers.refuse_transforms(annotate(List[Tensor], [{tracked}]))")
        for value in program.inputs:
            out.add(f"{names[value]} = {given[value]}{'.detach()' if value.kind is Kind.TENSOR else ''}")
        BlockWriter(out, names).nodes(program.forward)
        out.add(*(f"output{index} = {names[value]}" for index, value in enumerate(program.outputs)))
        if program.tracked and any(program.differentiable):
            needed = " or ".join(f"input{index}.requires_grad" for index in sorted(program.tracked))
            with out.nested(f"if torch.is_grad_enabled() and ({needed}):"):
                _attach_gradient(plan, given, names, out, space)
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
