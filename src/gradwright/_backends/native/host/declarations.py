"""The operators, kernels and Functions that the code of one file refers to."""

from dataclasses import dataclass, field

from ...._ir.program import Program
from ...._torch_private.operators import Overload, operator_name, schema
from ..body import NAME
from ..cpu.kernels import kernel_source
from ..cuda.embedding import description
from ..cuda.kernels import CudaKernel, cuda_kernel
from ..fusion.stages import Plan

# Each kernel adds to the time of the build, so a very long Function leaves its tail to ATen.
MAX_KERNELS = 48


@dataclass
class Declarations:
    operators: dict[Overload, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    callees: dict[Program, str] = field(default_factory=dict)
    # The template that builds each kernel for its instruction sets.
    launcher: str = "vectorised"
    # Whether the code around the kernels is optimised. For a unit, that would take most of the time of the build.
    is_optimised: bool = True
    # Whether the kernels from here on are written for CUDA too. Each has a name, and the line that it starts at.
    for_cuda: bool = False
    cuda_kernels: dict[CudaKernel, tuple[str, str]] = field(default_factory=dict)

    def operator(self, op: Overload) -> str:
        name = "_".join(filter(None, [*operator_name(op).split("::"), schema(op).overload]))
        return self.operators.setdefault(
            op, name if name not in self.operators.values() else f"{name}_{len(self.operators)}"
        )

    def kernel(self, plan: Plan) -> str | None:
        text = kernel_source(plan, self.launcher)
        if text not in self.kernels and len(self.kernels) < MAX_KERNELS:
            self.kernels[text] = f"kernel{len(self.kernels)}"
        return self.kernels.get(text)

    def cuda_kernel(self, plan: Plan) -> str:
        entry = f"cuda{len(self.cuda_kernels)}", plan.group.nodes[0].location.brief
        return self.cuda_kernels.setdefault(cuda_kernel(plan), entry)[0]

    def __str__(self) -> str:
        lines = [
            f'const gw::Operator {name}("{operator_name(op)}", "{schema(op).overload}");'
            for op, name in self.operators.items()
        ]
        kernels = [text.replace(NAME, name) for text, name in self.kernels.items()]
        kernels += [description(kernel, *entry) for kernel, entry in self.cuda_kernels.items()]
        return "\n".join([*lines, "", *kernels])
