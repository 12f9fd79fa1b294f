"""Finds the Functions whose backward is the derivative of their forward, to every order.

Inside another Function, such a one can be left to autograd. Agreement at random points shows it only for analytic
maps, and it carries over to other sizes only for elementwise ones. So the operators are checked first.
"""

import torch

from .._ir import interpret
from .._ir.facts import name_of
from .._ir.graph import Aten, Block, Kind, Prim, Value
from .._ir.program import Program

_ANALYTIC = frozenset(
    """add alias clone contiguous cos cosh div divide erf exp expm1 mul multiply neg negative ones_like positive
    reciprocal rsub sigmoid sin sinh square sub subtract tan tanh true_divide zeros_like""".split()  # noqa: SIM905
)
_ARITHMETIC = frozenset(("add", "sub", "mul", "truediv", "neg"))


def _is_analytic(block: Block) -> bool:
    # A transparent Function inside this one leaves a guard against complex numbers.
    about_complex: set[Value] = set()
    for node in block.nodes:
        if isinstance(node, Aten):
            exponent = node.args[1] if node.name == "pow" else None
            whole = type(exponent) in (int, float) and float(exponent).is_integer()  # type: ignore[arg-type]
            plain = node.name in _ANALYTIC and not (node.named.get("rounding_mode") or node.named.get("dtype"))
            if node.grad_mode is False or not (whole or plain):
                return False
        elif name_of(node) == "is_complex" or (not node.blocks and node.args and node.args[0] in about_complex):
            about_complex.update(node.results)
        elif not (isinstance(node, Prim) and node.name in _ARITHMETIC):
            return False
    return True


def is_transparent(program: Program) -> bool:
    """For real numbers."""
    real = all(v.kind is Kind.FLOAT or getattr(v.dtype, "is_floating_point", False) for v in program.inputs)
    # To autograd, any other tensor that forward leaves behind is a constant.
    live = all(v.kind is Kind.FLOAT or v in program.inputs or v in program.outputs for v in program.residuals)
    tracked = {index for index, value in enumerate(program.inputs) if value.kind is Kind.TENSOR} == program.tracked
    if not (real and live and tracked and all(program.differentiable)) or program.once_differentiable:
        return False
    if program.nested_call or not (_is_analytic(program.forward) and _is_analytic(program.backward)):
        return False
    generator, flags = torch.Generator().manual_seed(0), dict(program.needs)

    def draw() -> torch.Tensor:
        return torch.randn(32, generator=generator, dtype=torch.float64)

    args = [
        draw().requires_grad_(flags.get(index, True)) if index in program.tracked else float(draw()[0])
        for index in range(len(program.inputs))
    ]
    sources = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    seeds = [draw() for _ in program.outputs]

    def gradients(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        total = sum((output * seed).sum() for output, seed in zip(outputs, seeds, strict=False))
        return list(torch.autograd.grad(total, sources, materialize_grads=True))  # type: ignore[arg-type]

    if not sources:
        return True
    with torch.enable_grad():
        plain = interpret.Evaluator().block(program.forward, args)[: len(seeds)]
        if not any(output.requires_grad for output in plain):
            return False
        pairs = zip(gradients(list(interpret.apply(program, args))), gradients(plain), strict=True)
    return all(torch.allclose(given, true, rtol=1e-12, atol=1e-14) for given, true in pairs)
