"""A Function in stock operators, for a graph that is differentiated when it runs.

The transpose of backward is replayed into the graph. That gives terms whose gradient is the Function's, and the outputs
get it from them.
"""

import functools
from typing import Any

import torch

from ..._backends.portable.plan import Higher, Plan
from ..._ir.graph import GUARD_PREFIX, Block, Value
from ..._ir.linear_terms import as_type_of, none_of, tripwire, watching
from ..._ir.passes.transpose import by_autograd, short_form, sources_of
from ..._torch_private.tracing import shares_memory
from .replay.calls import Applied, CallSite, through_autograd
from .replay.flow import NEVER, OWN_LEAF
from .replay.gradients import negated_zero, once_differentiable_zero, with_gradient_of
from .replay.numbers import Held

# The operator by which a second derivative raises.
STOPPER = "_segment_reduce_backward"


def _under_autograd(site: CallSite, block: Block, given: list[Any]) -> list[Any]:
    """Runs `block` so that autograd sees what is done to those of `given` that require a gradient."""
    inner = site.replayer.fresh(
        call=site.node, grad_mode=True, differentiable=False, autograd_runs=True, transposes=True
    )
    refs = [inner.refs(item, OWN_LEAF if getattr(item, "requires_grad", False) else NEVER) for item in given]
    return inner.tensors(inner.run(block, refs))  # type: ignore[no-any-return]


def _watching(site: CallSite, plan: Plan, applied: Applied, known: dict[Value, Any], anchor: torch.Tensor) -> list[Any]:
    """Zeros that keep what eager saves, or that lead to the inputs that a second derivative would need."""
    program, zeros = plan.program, []
    given = [*zip(program.inputs, site.inputs, site.args, strict=True)]
    given += [
        (v, t, t) for v, t, on in zip(program.outputs, applied.outputs, program.differentiable, strict=True) if not on
    ]
    for index, (value, source, tensor) in enumerate(given):
        if _is_saved(plan, known, value, source):
            zeros.append(watching(anchor, tensor))
        elif index in plan.read_inputs and plan.higher is not Higher.EXACT:
            zeros.append(watching(anchor, none_of(tensor).clone()))
    return zeros


def _is_saved(plan: Plan, known: dict[Value, Any], value: Value, tensor: torch.Tensor) -> bool:
    """Whether forward has saved the memory of `tensor`, which it had for `value`. A cast may have made a copy."""
    return any(other is value and shares_memory(known[saved], tensor) for saved, other in plan.watched)


def _terms(site: CallSite, plan: Plan, applied: Applied, residuals: list[Any], sources: list[int]) -> list[Any]:
    """For each differentiable output, a tensor that passes its gradient to the inputs as backward does."""
    program = plan.program
    inputs, others = [site.args[index] for index in sources], [*residuals, *applied.outputs]
    if short := short_form(program, sources):
        term, usable = site.evaluate(short.block, [*inputs, *others])
        if usable:
            # Each of those inputs leads into the term, and so to the operator that has no forward mode.
            applied.stops_tangents = frozenset(sources if plan.higher is Higher.RAISES else ())
            return [term]

    def transposed(inputs: list[Any], others: list[Any], _: Any) -> list[torch.Tensor]:
        return _under_autograd(site, by_autograd(program, sources), [*(t.requires_grad_() for t in inputs), *others])

    return list(through_autograd(transposed, [inputs, others, site.replayer.taken]))


def _guarded(site: CallSite, plan: Plan, applied: Applied, known: dict[Value, Any], terms: list[Any]) -> list[Any]:
    """`terms`, with zeros added that make autograd raise where eager does, and where the file has no derivative."""
    anchor = functools.reduce(torch.add, [none_of(term).sum() for term in terms])
    zeros = _watching(site, plan, applied, known, anchor)
    if plan.higher is Higher.RAISES:
        zeros = [once_differentiable_zero(sum(zeros, anchor))]
    return [sum((as_type_of(term, zero) for zero in zeros), term) for term in terms]


def _quadratic_term(site: CallSite, plan: Plan, applied: Applied, residuals: list[Any], source: int) -> torch.Tensor:
    """No value and no slope, but the second derivative of an elementwise Function."""
    program, position = plan.program, plan.program.differentiable.index(True)

    def curvature(residuals: list[Any], outputs: list[Any], tensor: torch.Tensor, _: Any) -> list[torch.Tensor]:
        leaves = {program.inputs[source]: tensor, program.outputs[position]: outputs[position]}
        given = [
            leaves[v].requires_grad_() if v in leaves else r for v, r in zip(program.residuals, residuals, strict=True)
        ]
        slope = _under_autograd(site, program.backward, [*given, *map(torch.ones_like, outputs)])[source]
        if not slope.requires_grad:
            return [torch.zeros_like(tensor)]
        wanted = [tensor.requires_grad_(), outputs[position].requires_grad_()]
        direct, through_output = torch.autograd.grad(slope.sum(), wanted, allow_unused=True)
        direct = torch.zeros_like(tensor) if direct is None else direct
        return [direct if through_output is None else direct + through_output * slope]

    (curve,) = through_autograd(curvature, [residuals, list(applied.outputs), site.inputs[source], site.replayer.taken])
    # Anything else would spoil the first derivative too.
    assumed = site.replayer.notes.assume(site.node, "its second derivative is finite", program.location)
    site.replayer.require(Held(curve.isfinite().all()), GUARD_PREFIX + assumed)
    step = negated_zero(site.args[source])
    return torch.mul(step * step, curve / 2 + tripwire(step))


def portable_call(site: CallSite, plan: Plan) -> Applied:
    applied, program = site.inline(), plan.program
    sources = [index for index in sources_of(program) if site.flows[index]]
    if not sources or not any(program.differentiable):
        return applied
    known = dict(zip(site.program.residuals, applied.residuals or (), strict=True))
    residuals = [known[value] for value in program.residuals]
    terms = _guarded(site, plan, applied, known, _terms(site, plan, applied, residuals, sources))
    if plan.higher is Higher.SECOND:
        terms[0] = terms[0] + _quadratic_term(site, plan, applied, residuals, sources[0])
    outputs = []
    for value, output, flows in zip(program.outputs, applied.outputs, program.differentiable, strict=True):
        outputs.append(with_gradient_of(terms.pop(0), output) if flows else output)
        if flows and _is_saved(plan, known, value, output):
            # This changes nothing, and keeps its result, so backward raises if that is overwritten.
            torch.nn.functional.leaky_relu_(outputs[-1], 1.0)
    applied.outputs = outputs
    return applied
