"""Writes a program as one C++ file."""

from collections.abc import Sequence

from ...._findings import codes
from ...._findings.errors import Unsupported, summary
from ...._findings.text import Lines, printable
from ...._ir.graph import Block, used_in
from ...._ir.passes.aliases import Aliases, overwritten_inputs
from ...._ir.program import Program
from ...._ir.text import identifier
from ..libraries.library import UNNAMED, Library, Runtime
from ..syntax import KINDS, literal, record, string
from .blocks import FunctionWriter
from .declarations import Declarations
from .saving import Keep, Lean, lean


def _takes_absent_gradients(program: Program) -> bool:
    """Whether backward can run with no gradient at all. For a single output, it was recorded with one."""
    grads = [grad for grad, flows in zip(program.grad_params, program.differentiable, strict=True) if flows]
    return len(grads) > 1 or set(grads).isdisjoint(used_in(program.backward))


def _description(program: Program, variable: str, prefix: str, keep: Sequence[Keep], more: Sequence[str]) -> str:
    """`prefix` is that of the names of its forward and backward, and `more` are its last fields."""
    out = Lines("  ")
    overwritten, read = overwritten_inputs(program), set(used_in(program.backward))
    inputs, outputs = (
        {value: index for index, value in enumerate(values)} for values in (program.inputs, program.outputs)
    )
    with out.nested(f"const gw::Function {variable} = {{", "};"):
        out.add(f".name = {string(program.name)},", f'.operator_name = "{UNNAMED}",')
        with out.nested(".inputs = {", "},"):
            for index, value in enumerate(program.inputs):
                flags = {
                    "tracked": index in program.tracked,
                    "has_gradient": program.backward.results[index] is not None,
                    "overwritten": index in overwritten,
                    "dirty": index in program.dirty,
                }
                name = string(f"{identifier(value.name)}_{index}")
                out.add(record(name=name, kind=KINDS[value.kind], **{key: on or None for key, on in flags.items()}))
        with out.nested(".outputs = {", "},"):
            for value, flows, grad in zip(program.outputs, program.differentiable, program.grad_params, strict=True):
                out.add(record(differentiable=flows, gradient_is_read=grad in read, input=inputs.get(value)))
        with out.nested(".residuals = {", "},"):
            for value, saved, how in zip(program.residuals, program.saved, keep, strict=True):
                places = {"input": inputs.get(value), "output": outputs.get(value)}
                part = None if how is Keep.whole else f"gw::Keep::{how.name}"
                out.add(record(kind=KINDS[value.kind], saved=saved, **places, keep=part))
        writes = any(map(Aliases(program.backward).is_written, program.backward.params))
        out.add(f".forward = {prefix}forward,", f".backward = {prefix}backward,")
        out.add(f".backward_writes = {literal(writes)},")
        out.add(f".materialize_grads = {literal(program.materialize_grads)},")
        out.add(f".takes_absent_gradients = {literal(_takes_absent_gradients(program))},")
        out.add(f".once_differentiable = {literal(program.once_differentiable)},")
        if program.nested_call:
            reason = (
                f"{program.name} has no second derivative: its backward calls a Function ({program.nested_call.brief})"
            )
            out.add(f".no_second_derivative = {string(reason)},")
        out.add(*more)
    return str(out)


def _functions(
    forward: Block, backward: Block, prefix: str, declarations: Declarations, *, is_rare: bool = False
) -> list[str]:
    return [
        FunctionWriter(forward, declarations, is_rare=is_rare).write(f"{prefix}forward", is_backward=False),
        FunctionWriter(backward, declarations, is_rare=is_rare).write(f"{prefix}backward", is_backward=True),
    ]


def callee_definitions(declarations: Declarations) -> list[str]:
    """Those of the Functions that the code so far calls."""
    definitions = []
    for program, name in declarations.callees.items():
        definitions += _functions(program.forward, program.backward, f"{name}_", declarations, is_rare=True)
        definitions.append(_description(program, name, f"{name}_", [Keep.whole] * len(program.saved), []))
    return definitions


def _lean_definitions(leaner: Lean, program: Program, declarations: Declarations) -> list[str]:
    if leaner.program is program:
        return [_description(program, "lean", "", leaner.keep, ())]
    definitions, more = _functions(leaner.forward, leaner.backward, "lean_", declarations), []
    if leaner.postponed:
        block = leaner.postponed.block
        definitions.append(FunctionWriter(block, declarations).write("masks", is_backward=False))
        counts = {"arguments": len(block.params), "results": len(block.results)}
        more.append(f".postponed = {record(run='masks', input=leaner.postponed.input, **counts)}")
    return [*definitions, _description(leaner.program, "lean", "lean_", leaner.keep, more)]


def generate(program: Program, *, for_cuda: bool = False) -> Library:
    """One that is `for_cuda` has kernels for that device too.

    Raises `Unsupported` for anything that we fail to write, so that the caller can take another way.
    """
    try:
        return _library(program, Declarations(for_cuda=for_cuda))
    except Exception as error:
        message = f"gradwright failed to write {program.name} as C++ ({summary(error)})"
        raise Unsupported(codes.CONSTRUCT(message, program.location)) from error


def _library(program: Program, declarations: Declarations) -> Library:
    definitions, leaner = _functions(program.forward, program.backward, "", declarations), lean(program)
    if leaner:
        # The runtime picks this version on the CPU only.
        declarations.for_cuda = False
        definitions += _lean_definitions(leaner, program, declarations)
    more = [".lean = &lean,"] if leaner else []
    definitions.append(_description(program, "function", "", [Keep.whole] * len(program.saved), more))
    title = printable(f"{program.name}, from {program.location.brief}")
    return as_library(program.name, title, declarations, definitions, "gw::register_function(function)")


def as_library(name: str, title: str, declarations: Declarations, definitions: list[str], registration: str) -> Library:
    parts = [
        f"// {title}\n// Generated by gradwright.",
        '#include "gradwright_math.h"\n\nnamespace {\n',
        str(declarations),
        *definitions,
        f"const bool registered = {registration};\n\n}}  // namespace\n",
    ]
    source, runtime = "\n".join(parts), Runtime.current()
    operator = f"{identifier(name, 'function')[:48]}_{runtime.digest_with(source)}"
    return Library(operator, source.replace(UNNAMED, operator), runtime)
