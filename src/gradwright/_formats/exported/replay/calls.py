"""A model's call of a Function: what it does to the model's memory, and to autograd that runs during the trace.

How its outputs get into the graph is up to the format.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...._findings.errors import GradwrightError
from ...._ir.effects import draws
from ...._ir.graph import Block, Call, Kind
from ...._ir.passes.aliases import Aliases, overwritten_inputs
from ...._ir.passes.dead_code import prune
from ...._ir.program import Program
from ...._objects.trees import leaves, tensors_in, tree_map
from ...._torch_private import tracing as private
from .attempts import Notes, Retry, Unexportable, unexportable
from .flow import NEVER, OWN_LEAF, Flow, joined
from .gradients import attach
from .memory import Keeper, Ref, parts_of
from .replayer import Replayer
from .variants import choose, follow_flags


@dataclass
class CallSite:
    """One call. `args` hold tensors with their gradients, and `inputs` the same without."""

    replayer: Replayer
    node: Call
    program: Program
    args: list[Any]
    inputs: list[Any]
    # Per argument, whether it may need a gradient.
    flows: list[Flow]

    @functools.cached_property
    def overwritten(self) -> list[int]:
        return overwritten_inputs(self.program)

    @functools.cached_property
    def changes(self) -> Block:
        """Forward, from the inputs to the outputs, followed by the overwritten inputs."""
        program = self.program
        return prune(replace(program.forward, results=program.outputs + [program.inputs[i] for i in self.overwritten]))

    def evaluate(self, block: Block, args: Sequence[Any], **settings: Any) -> list[Any]:
        """The results of a block that no gradient passes through."""
        inner = self.replayer.fresh(call=self.node, grad_mode=False, differentiable=False, **settings)
        made = {id(arg): inner.refs(arg) for arg in args}
        refs = [made[id(arg)] for arg in args]
        return inner.tensors(inner.run(block, refs))  # type: ignore[no-any-return]

    def inline(self) -> "Applied":
        """Trace forward where it is called."""
        forward, count = self.program.forward, len(self.program.outputs)
        results = self.evaluate(replace(forward, results=forward.results + self.changes.results[count:]), self.inputs)
        return Applied(results[:count], results[len(forward.results) :], results[count : len(forward.results)])

    def outlines(self) -> list[torch.Tensor]:
        """For each result of `changes`, an expanded zero of its shape and dtype. This is a guess, to be checked."""
        given = tensors_in(self.inputs)
        found: list[tuple[Sequence[Any], torch.dtype, torch.device]] = []
        notes = Notes()
        while not found:
            try:
                with private.unrecorded(), private.unguarded():
                    results = self.evaluate(self.changes, self.inputs, notes=notes, taken=None)
                found = [(result.shape, result.dtype, result.device) for result in results]
            except Retry:
                continue
            except GradwrightError:
                break
        if not found or any(private.example_of(size) is None for shape, _, _ in found for size in shape):
            found = [(self._like(v.shape), v.dtype, given[0].device) for v in self.changes.results]
        return [torch.zeros((), dtype=dtype, device=device).expand(shape) for shape, dtype, device in found]

    def _like(self, shape: tuple[int, ...]) -> list[Any]:
        """A recorded shape, with each size taken from an input that had it, and at the same position if possible."""
        pairs = zip(self.program.inputs, self.inputs, strict=True)
        inputs = [(value.shape, tensor.shape) for value, tensor in pairs if value.kind is Kind.TENSOR]
        inputs.sort(key=lambda pair: pair[0] != shape)
        sizes = [(old, dim, new) for pair in inputs for dim, (old, new) in enumerate(zip(*pair, strict=False))]
        return [
            next((new for old, at, new in sorted(sizes, key=lambda s: s[1] != dim) if old == size != 1), size)
            for dim, size in enumerate(shape)
        ]


@dataclass
class Applied:
    """What a format has put into the graph for one call."""

    outputs: Sequence[torch.Tensor]
    # The new values of the inputs that are overwritten.
    changed: Sequence[torch.Tensor]
    # None if they were not computed.
    residuals: Sequence[Any] | None = None
    # The inputs for which the graph raises already if they have a tangent of forward mode.
    stops_tangents: frozenset[int] = frozenset()


# If the graph is differentiable, the outputs that this gives must have the Function's gradient.
Style = Callable[[CallSite], Applied]


def _with_backward(site: CallSite, applied: Applied) -> Sequence[torch.Tensor]:
    """The outputs, with backward behind them for autograd that runs during the trace."""
    program, replayer = site.program, site.replayer
    if applied.residuals is None and draws(program.forward):
        raise unexportable(f"{program.name} draws random numbers that its backward needs again", site.node.location)
    computed = site.inline().residuals if applied.residuals is None else applied.residuals
    assert computed is not None

    def backward(outputs: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        again = torch.is_grad_enabled()
        if again and replayer.differentiable and (program.once_differentiable or program.nested_call):
            raise unexportable(f"{program.name} has no second derivative", program.location, "Set create_graph=False.")
        records = again and not program.once_differentiable
        inner = replayer.fresh(call=site.node, grad_mode=records, lends=False)
        given = []
        for value, residual in zip(program.residuals, computed, strict=True):
            if value in program.outputs:
                given.append(inner.refs(outputs[program.outputs.index(value)], OWN_LEAF))
            elif value in program.inputs and (index := program.inputs.index(value)) not in site.overwritten:
                given.append(inner.refs(site.args[index], site.flows[index]))
            else:
                given.append(inner.refs(residual))
        given += inner.refs(list(grads), OWN_LEAF if again else NEVER)
        with torch.enable_grad():
            found = inner.tensors(inner.run(program.backward, given), cut=not records)
        return [grad if index in program.tracked else None for index, grad in enumerate(found)]

    tracked = [arg if index in program.tracked else None for index, arg in enumerate(site.args)]
    return attach(applied.outputs, tracked, backward, program.differentiable, program.materialize_grads)


def _freeze_shared(program: Program, args: Sequence[Any], results: Sequence[Ref]) -> None:
    """The graph has copies where eager may have one tensor under two names."""
    aliases, pairs = (
        Aliases(program.forward),
        list(zip(program.inputs + program.outputs, [*args, *results], strict=True)),
    )
    kept = [value for value, saved in zip(program.residuals, program.saved, strict=True) if not saved]
    for value, ref in pairs:
        others = [other for other, its in pairs if its is not ref]
        if isinstance(ref, Ref) and aliases.overlap(value, others + kept):
            ref.place.cell.frozen = f"a tensor that {program.name} returns as a view, or keeps on ctx"


def _note_saved(site: CallSite, args: Sequence[Any], results: Sequence[Ref]) -> None:
    program, aliases = site.program, Aliases(site.program.forward)
    flowing = tensors_in([arg for arg, flow in zip(site.args, site.flows, strict=True) if flow])
    for value, ref in zip(program.inputs + program.outputs, [*args, *results], strict=True):
        if isinstance(ref, Ref) and aliases.overlap(value, program.residuals):
            is_operand = value in program.inputs and value in program.residuals
            ref.place.cell.keepers.append(Keeper(lambda: True, flowing, ref if is_operand else None))


def _call(style: Style, replayer: Replayer, node: Call, args: list[Any]) -> list[Ref]:
    records = replayer.records(node)
    program = choose(node, [replayer.flow(arg) for arg in args], replayer.differentiable)
    flows = [replayer.flow(a) if records and i in program.tracked else NEVER for i, a in enumerate(args)]
    # A tensor that is passed twice stays one tensor.
    read = {id(arg): replayer.tensors(arg, cut=True) for arg in args}
    inputs = [read[id(arg)] for arg in args]
    live = [replayer.tensors(arg) if flow else cut for arg, flow, cut in zip(args, flows, inputs, strict=True)]
    site = CallSite(replayer, node, program, live, inputs, flows)
    cells = [part for part in parts_of(args) if not isinstance(part, torch.Tensor | torch.SymInt | torch.SymBool)]
    if any(cells.count(ref.place.cell) > 1 for index in site.overwritten for ref in leaves(args[index])):
        raise unexportable(f"{program.name} overwrites a tensor that it gets twice", node.location)
    applied = style(site)
    replayer.refuse_tangents([args[index] for index in sorted(program.tracked - applied.stops_tangents)])
    if replayer.differentiable:
        applied.outputs = follow_flags(site, args, applied.outputs)
    outputs = applied.outputs
    if replayer.autograd_runs and any(tensor.requires_grad for tensor in tensors_in(live)):
        outputs = _with_backward(site, applied)
    pairs = zip(flows, program.backward.results, strict=True)
    flow = joined(each.ended() if grad is None else each for each, grad in pairs)
    results = [replayer.refs(o, flow if on else NEVER) for o, on in zip(outputs, program.differentiable, strict=True)]
    for index, tensor in zip(site.overwritten, applied.changed, strict=True):
        if index in program.dirty and program.inputs[index] in program.outputs:
            position = program.outputs.index(program.inputs[index])
            replayer.write(node, args[index], outputs[position], flow, seen=records)
            results[position] = args[index]
        else:
            replayer.write(node, args[index], tensor, NEVER, seen=False, quiet=True)
    _freeze_shared(program, args, results)
    if replayer.matters(flow):
        _note_saved(site, args, results)
    return results


def calling(style: Style) -> Callable[[Replayer, Call, list[Any]], list[Ref]]:
    """A tracer's `apply`."""

    def apply(replayer: Replayer, node: Call, args: list[Any]) -> list[Ref]:
        try:
            return _call(style, replayer, node, args)
        except Unexportable as refusal:
            refusal.call = node
            raise

    return apply


def through_autograd(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`function(*inputs)`, which runs autograd and returns a list of tensors. Export itself would not see that work."""
    parts = list({id(part): part for part in parts_of(inputs)}.values())

    def run() -> Any:
        # A leaf of our own leaves the caller's tensors as they are.
        own = tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, list(inputs))
        with torch.enable_grad():
            return function(*own)

    graph = private.subgraph(run, parts)
    with private.unguarded():
        return graph(*parts)
