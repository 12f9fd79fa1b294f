"""The short form of a portable Function: a simple backward is transposed in advance.

The general form runs backward on a dummy and calls the autograd engine, in every forward.
"""

from ..._backends.portable.plan import Higher, Plan
from ..._findings.text import Lines
from ..._ir.passes.linear_graph import Add, LinearGraph, Scale, Step, Sum, linear_graph
from ..._ir.text import Names, identifier
from .blocks import BlockWriter
from .source import TYPES, Namespace


class _Transposer:
    """Each step has a size, which is that of its result in backward, and a term, whose gradient will be that result."""

    def __init__(self, graph: LinearGraph, writer: BlockWriter) -> None:
        self.graph, self.writer, self.out = graph, writer, writer.out
        self.numbers = {step: number for number, step in enumerate(graph.steps)}
        self.started: set[Step] = set()

    def size(self, step: Step) -> str:
        return f"size{self.numbers[step]}"

    def dims(self, step: Sum) -> str:
        return self.writer.arg(step.dims, "List[int]")

    def sizes(self, output: str) -> list[str]:
        """Returns the conditions under which the steps mean what they do here."""
        tests = []
        for step in self.graph.steps:
            size = f"{output}.size()"
            if isinstance(step, Scale):
                size = self.size(step.source)
                tests += [f"{self.writer.arg(step.whole)}.size() == {size}"] if step.whole else []
                for tensor in step.tensors if not step.whole else ():
                    size = f"helpers.broadcast_size({size}, {self.writer.arg(tensor)}.size())"
            elif isinstance(step, Add):
                size = f"helpers.broadcast_size({self.size(step.first)}, {self.size(step.second)})"
            elif isinstance(step, Sum):
                size = f"helpers.summed_size({self.size(step.source)}, {self.dims(step)}, {step.keepdim})"
            self.out.add(f"{self.size(step)} = {size}")
        return tests

    def contribute(self, step: Step, text: str) -> None:
        term = f"term{self.numbers[step]}"
        self.out.add(f"{term} = {term} + {text}" if step in self.started else f"{term} = {text}")
        self.started.add(step)

    def terms(self, inputs: dict[int, str]) -> None:
        for index, step in self.graph.results.items():
            self.contribute(step, f"helpers.expanded({inputs[index]}, {self.size(step)})")
        for step in (step for step in reversed(self.graph.steps) if step in self.started):
            term = f"term{self.numbers[step]}"
            if isinstance(step, Scale):
                args = ", ".join(term if arg is None else self.writer.arg(arg) for arg in step.args)
                self.contribute(step.source, f"helpers.reduced(aten.{step.name}({args}), {self.size(step.source)})")
            elif isinstance(step, Add):
                self.contribute(step.first, f"helpers.reduced({term}, {self.size(step.first)})")
                self.contribute(step.second, f"{'-' * step.subtracts}helpers.reduced({term}, {self.size(step.second)})")
            elif isinstance(step, Sum):
                spread = f"helpers.spread({term}, {self.size(step.source)}, {self.dims(step)}, {step.is_mean})"
                self.contribute(step.source, spread)


def short_form(plan: Plan, given: Names, names: Names, space: Namespace) -> tuple[int, str] | None:
    """The index of the differentiable output, and a call that gives a term with that output's gradient.

    The call gives None where it doesn't apply, as for mixed dtypes. `given` has the names of the caller's inputs, and
    `names` those of forward's values.
    """
    program, graph = plan.program, linear_graph(plan.program)
    if graph is None or plan.higher is Higher.SECOND:
        return None
    position = program.differentiable.index(True)
    name, out, own = space.unique(f"{identifier(program.name)}_short"), Lines("    "), Names()
    writer, output = BlockWriter(out, own), own[program.grad_params[position]]
    transposer, inputs = _Transposer(graph, writer), {index: f"input{index}" for index in graph.results}
    params = [f"{source}: Tensor" for source in inputs.values()]
    params += [f"{own[value]}: {TYPES[value.kind]}" for value in graph.factors.params]
    with out.nested(f"def {name}({', '.join(params)}) -> Optional[Tensor]:"):
        writer.nodes(graph.factors)
        tests = [f"{source}.dtype == {output}.dtype" for source in inputs.values()] + transposer.sizes(output)
        out.add("result = annotate(Optional[Tensor], None)")
        with out.nested(f"if {' and '.join(tests)}:"):
            transposer.terms(inputs)
            with out.nested(f"if term0.requires_grad and term0.dtype == {output}.dtype:"):
                out.add("result = term0")
        out.add("return result")
    space.define(name, str(out))
    args = [given[program.inputs[index]] for index in inputs]
    args += [names[value] + ".clone()" * (i in plan.copied & graph.kept) for i, value in enumerate(program.residuals)]
    args += [f"output{i}" if i == position else f"torch.zeros_like(output{i})" for i in range(len(program.outputs))]
    return position, f"{name}({', '.join(args)})"
