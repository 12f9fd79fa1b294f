"""A Function in stock operators, for a graph that is differentiated when it runs.

Backward is transposed while the model is traced. That gives terms whose gradient is the Function's, and the outputs get
it from them.
"""

import functools
from typing import Any

import torch

from ..._backends.portable.plan import Higher, Plan
from ..._ir.graph import GUARD_PREFIX, Aten, Value
from ..._ir.passes.linear_terms import last_put, last_scattered, none_of, tripwire, watching
from ..._torch_private.tracing import shares_memory
from .replay.calls import Applied, Site, through_autograd
from .replay.flow import NEVER, OWN_LEAF
from .replay.gradients import negated_zero, once_differentiable_zero, with_gradient_of
from .replay.numbers import Held


def _keep_last(node: Aten, args: list[Any]) -> None:
    name, named = node.name.removesuffix("_"), node.named
    if name == "scatter" and "src" in named and "reduce" not in named:
        args[3] = last_scattered(*args[:4])
    if name == "index_put" and not args[3] and any(i is not None and i.dtype is not torch.bool for i in args[1]):
        args[2] = last_put(*args[:3])


def _backward(site: Site, plan: Plan, given: list[Any]) -> list[Any]:
    """Runs backward so that autograd sees what is done to those of `given` that require a gradient."""
    inner = site.tracer.fresh(call=site.node, grad_mode=True, differentiable=False, autograd_runs=True, transposes=True)
    inner.adjust = _keep_last
    refs = [inner.refs(item, OWN_LEAF if getattr(item, "requires_grad", False) else NEVER) for item in given]
    return inner.tensors(inner.run(plan.program.backward, refs))  # type: ignore[no-any-return]


def _watching(site: Site, plan: Plan, applied: Applied, known: dict[Value, Any], anchor: torch.Tensor) -> list[Any]:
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


def _terms(site: Site, plan: Plan, applied: Applied, known: dict[Value, Any], sources: list[int]) -> list[torch.Tensor]:
    """For each differentiable output, a tensor that passes its gradient to the inputs as backward does."""
    unreached: list[int] = []
    residuals = [known[value] for value in plan.program.residuals]

    def transposed(residuals: list[Any], outputs: list[Any], inputs: list[Any], _: Any) -> list[torch.Tensor]:
        # Backward is linear, so the values don't matter.
        grads = [torch.zeros_like(output, memory_format=torch.contiguous_format) for output in outputs]
        probes = [grad.requires_grad_() for grad, on in zip(grads, plan.program.differentiable, strict=True) if on]
        found, pairs = _backward(site, plan, residuals + grads), []
        for index, tensor in zip(sources, inputs, strict=True):
            if found[index] is not None and found[index].requires_grad:
                pairs.append((found[index], tensor.to(found[index].dtype).expand_as(found[index])))
            elif found[index] is not None:
                unreached.append(index)
        if not pairs:
            return probes
        results, seeds = zip(*pairs, strict=True)
        return list(torch.autograd.grad(results, probes, seeds, create_graph=True, materialize_grads=True))

    inputs = [site.args[index] for index in sources]
    terms = through_autograd(transposed, [residuals, list(applied.outputs), inputs, site.tracer.taken])
    # Eager gives zeros and not None for those inputs, and runs backward with zeros for an output that isn't used.
    zeros = [none_of(tensor).sum() for tensor in [*(site.args[i] for i in unreached), *terms * (len(terms) > 1)]]
    anchor = functools.reduce(torch.add, [none_of(term).sum() for term in terms])
    kept = _watching(site, plan, applied, known, anchor)
    zeros += [once_differentiable_zero(sum(kept, anchor))] if plan.higher is Higher.RAISES else kept
    return [sum((zero.to(term.dtype) for zero in zeros), term) for term in terms]


def _quadratic_term(site: Site, plan: Plan, applied: Applied, residuals: list[Any], source: int) -> torch.Tensor:
    """No value and no slope, but the second derivative of an elementwise Function."""
    program, position = plan.program, plan.program.differentiable.index(True)

    def curvature(residuals: list[Any], outputs: list[Any], tensor: torch.Tensor, _: Any) -> list[torch.Tensor]:
        leaves = {program.inputs[source]: tensor, program.outputs[position]: outputs[position]}
        given = [
            leaves[v].requires_grad_() if v in leaves else r for v, r in zip(program.residuals, residuals, strict=True)
        ]
        slope = _backward(site, plan, [*given, *map(torch.ones_like, outputs)])[source]
        if not slope.requires_grad:
            return [torch.zeros_like(tensor)]
        wanted = [tensor.requires_grad_(), outputs[position].requires_grad_()]
        direct, through_output = torch.autograd.grad(slope.sum(), wanted, allow_unused=True)
        direct = torch.zeros_like(tensor) if direct is None else direct
        return [direct if through_output is None else direct + through_output * slope]

    (curve,) = through_autograd(curvature, [residuals, list(applied.outputs), site.inputs[source], site.tracer.taken])
    # Anything else would spoil the first derivative too.
    assumed = site.tracer.notes.assume(site.node, "its second derivative is finite", program.location)
    site.tracer.require(Held(curve.isfinite().all()), GUARD_PREFIX + assumed)
    step = negated_zero(site.args[source])
    return torch.mul(step * step, curve / 2 + tripwire(step))


def portable_call(site: Site, plan: Plan) -> Applied:
    applied, program = site.inline(), plan.program
    sources = [index for index, grad in enumerate(program.backward.results) if grad is not None and site.flows[index]]
    if not sources or not any(program.differentiable):
        return applied
    known = dict(zip(site.program.residuals, applied.residuals or (), strict=True))
    residuals = [known[value] for value in program.residuals]
    terms = _terms(site, plan, applied, known, sources)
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
