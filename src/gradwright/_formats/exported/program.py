"""From a model's trace to an `ExportedProgram`."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._capture.model_recording import Example, OptionalOutput, Trace
from ..._capture.signature import Hole, holes
from ..._findings import codes
from ..._findings.errors import GradwrightError, Unsupported, summary
from ..._findings.finding import Location, method_at
from ..._ir.graph import GUARD_PREFIX, Call, Kind, Prim, Value, values_in, walk
from ..._ir.passes.aliases import Aliases, overwritten_inputs
from ..._objects.trees import as_outputs, leaves, plain_containers, tensors_in, tree_map
from ..._torch_private import tracing as private
from ..loaded.layout import LAYOUT, Layout
from ..loaded.survey import layout_of
from .explicit_state import state_names, unwrapped
from .interface import argument_names, assumed_inputs, eager_output, every_size
from .members import Members, state_refusal
from .mirror import mirror_of
from .replay.attempts import Notes, Retry, untraceable
from .replay.calls import Style, calling, through_autograd
from .replay.gradients import without_gradient
from .replay.memory import Ref
from .replay.numbers import Held, hold, is_symbolic
from .replay.sources import Sources
from .replay.tracer import Tracer
from .stateless import Writes


@dataclass(frozen=True)
class Target:
    """What kind of program is wanted."""

    vjp: bool = False
    # For another engine, which takes and returns flat tensors, overwrites nothing, and has no autograd.
    foreign: bool = False
    dynamic_shapes: Any = None
    # Whether a size that is free must be at least 2.
    without_ones: bool = False
    tracer: Callable[..., Tracer] = Tracer
    # Each export adds its layout. A `.pt2` program carries its own, and the writer of another format takes the last.
    layouts: list[Layout] = field(default_factory=list)

    @property
    def differentiable(self) -> bool:
        return not (self.vjp or self.foreign)


@dataclass
class Exported:
    program: torch.export.ExportedProgram
    notes: Notes
    # The model's own.
    assumptions: list[str]
    # A name for each leaf of the arguments, and of the results.
    inputs: list[str]
    outputs: list[str]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export warns about its own insides, and logs errors that it also raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _is_float(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point()


def _refuse_autocast(like: torch.Tensor) -> None:
    """Eager runs a backward outside autocast. No operator asks about it, but under it this sum is rounded to 1."""
    one = like.new_ones((1, 1), dtype=torch.float32)
    private.assert_true(torch.mm(one, one) + 2.0**-12 != 1, f"{GUARD_PREFIX}autocast is off")


class _Forward:
    """One attempt at the exported module's `forward`."""

    def __init__(self, members: Members, example: Example, style: Style, target: Target, notes: Notes) -> None:
        self.members, self.trace, self.target = members, members.trace, target
        self.where = method_at(unwrapped(members.model)[0])
        # Beside each of the block's inputs, its value in the example.
        self.examples = _at_holes(self.trace.inputs, (example.args, example.kwargs))
        self.runs_autograd = target.vjp or any(
            isinstance(node, Prim) and node.name == "gradients" for node in walk(self.trace.block)
        )
        self.tracer = target.tracer(
            notes, calling(style), target.differentiable, self.runs_autograd, not target.foreign
        )
        self.sources = Sources(self.tracer)
        # What the results are made of. Filled in while they are traced.
        self.structure: Any = None
        # The inputs and members to overwrite, each with whether autograd sees that.
        self.stores: list[tuple[Value, bool]] = []
        # The last line that overwrites each of them in eager.
        self.written_at: dict[Value, Location] = {}

    def _start(self, given: dict[Value, Any]) -> list[Any]:
        block, tracer, values = self.trace.block, self.tracer, []
        starts = dict(zip(block.params, self.examples, strict=False)) | self.members.starts
        aliases, made = Aliases(block), dict[int, Ref]()
        calls = [node for node in walk(block) if isinstance(node, Call)]
        given_up = [v for c in calls for p in c.programs for i in overwritten_inputs(p) for v in values_in(c.args[i])]
        for param in block.params:
            value = given[param]
            if param.kind is not Kind.TENSOR or value is None:
                values.append(Held(value) if isinstance(value, torch.Tensor) else value)
                continue
            start = starts[param]
            if tracer.notes.asks_identity and id(start) in made and param not in self.members.paths:
                values.append(made[id(start)])
                continue
            if start.requires_grad and self.runs_autograd:
                value.requires_grad_()
            is_assigned = param in self.members.assigned
            changes = is_assigned or aliases.is_written(param) or aliases.overlap(param, given_up)
            is_member = param in self.members.paths and not is_assigned
            made[id(start)] = self.sources.add(param, value, start.requires_grad, changes=changes, is_member=is_member)
            values.append(made[id(start)])
        return values

    def _output(self, template: Any, results: list[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if type(leaf) is OptionalOutput:
                if type(results[leaf.present.index]) is not bool:
                    raise untraceable("whether an output is None changes from call to call", self.where)
                return fill(leaf.tensor) if results[leaf.present.index] else None
            return self.tracer.tensors(results[leaf.index]) if type(leaf) is Hole else leaf

        return plain_containers(tree_map(fill, template))

    def _stored(self, given: dict[Value, Any], starts: list[Any], results: list[Any]) -> list[torch.Tensor]:
        members, tensors, unfit = self.members, [], []
        assigned = {param: self._output(template, results) for param, template in members.assigned.items()}
        for param, start in zip(self.trace.block.params, starts, strict=True):
            cell = start.place.cell if isinstance(start, Ref) else None
            if cell and cell.written_at is not None and cell.home is None:
                self.stores.append((param, cell.recorded))
                self.written_at[param] = cell.written_at
                tensors.append(self.tracer.memory.values(cell))
            if param in assigned:
                new = assigned[param] if isinstance(assigned[param], torch.Tensor) else hold(assigned[param]).tensor
                shapes = [[private.example_of(size) for size in tensor.shape] for tensor in (new, given[param])]
                if shapes[0] != shapes[1] or new.dtype is not given[param].dtype or new.shape != given[param].shape:
                    unfit.append(members.paths[param])
                # Its shape stays, so if its values aren't read either, an engine without state loses nothing.
                if not self.target.foreign or cell is None or cell.read:
                    self.stores.append((param, True))
                    tensors.append(new)
        unfit += members.wrongly_dropped(lambda template: self._output(template, results))
        if unfit:
            raise state_refusal(members.model, unfit, "an exported graph can't change the shape of a buffer")
        return tensors

    def _gradients(self, output: Any, inputs: list[torch.Tensor], cotangents: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = list(zip(filter(_is_float, leaves(output)), cotangents, strict=True))
        for tensor, cotangent in pairs:
            for size, other in zip(tensor.shape, cotangent.shape, strict=True):
                private.require_size(size == other)
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        if not pairs or not inputs:
            return [torch.zeros_like(tensor) for tensor in inputs]
        outputs, seeds = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True))

    def _compute(self, values: list[Any], cotangents: list[torch.Tensor]) -> list[Any]:
        """The tensors and sizes in the results, followed by what is to be stored."""
        block = self.trace.block
        given = dict(zip(block.params, values, strict=True))
        starts = self._start(given)
        homes = [Ref(start.place) if isinstance(start, Ref) else start for start in starts]
        results = self.tracer.run(block, starts)
        self.sources.finish(results)
        output = self._output(self.trace.outputs, results)
        if self.target.vjp:
            wanted = [v for v, e in zip(values, self.examples, strict=False) if getattr(e, "requires_grad", False)]
            output = (*as_outputs(output), *self._gradients(output, wanted, cotangents))
        self.structure = output
        varying = [leaf.tensor if isinstance(leaf, Held) else leaf for leaf in leaves(output) if _varies(leaf)]
        return varying + self._stored(given, homes, results)

    def __call__(self, mirror: torch.nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        count, params = len(self.trace.inputs[0]), self.trace.block.params
        inputs, cotangents = _at_holes(self.trace.inputs, (args[:count], kwargs)), args[count:]
        given = dict(zip(params, inputs, strict=False)) | self.members.fetch(mirror)
        tensors = tensors_in([inputs, cotangents])
        for size in [size for tensor in tensors for size in tensor.shape if self.target.without_ones]:
            if is_symbolic(size):
                private.require_size(size >= 2)
        if not self.target.foreign:
            for tensor in tensors:
                # Export checks sizes, but neither ranks nor dtypes. This permutation fails on another rank.
                private.assert_metadata(tensor.permute(tuple(range(tensor.dim()))), dtype=tensor.dtype)
        if self.target.differentiable and tensors and self.trace.uses:
            _refuse_autocast(tensors[0])
        operands: Any = [[given[param] for param in params], cotangents]
        if self.target.vjp and not self.target.foreign:
            # Autograd would find the derivative of forward there, and not the Function's.
            operands = tree_map(lambda leaf: without_gradient(leaf) if _is_float(leaf) else leaf, operands)
        flat = iter(through_autograd(self._compute, operands) if self.runs_autograd else self._compute(*operands))

        def result(leaf: Any) -> Any:
            value = next(flat) if _varies(leaf) else leaf
            if type(value) is str and not self.target.foreign:
                raise untraceable("it returns a string, and torch.export can't load that", self.where)
            if self.target.foreign:
                return hold(value).tensor if is_symbolic(value) or type(value) in (int, float, bool) else value
            return value.item() if isinstance(leaf, Held) else value

        output = tree_map(result, self.structure)
        if self.target.foreign:
            output = tuple(tensors_in(output))
        # A program that is loaded and then decomposed forgets the conditions that it checks outside its graph.
        sizes = [*inputs, *(size for tensor in tensors for size in tensor.shape)]
        for condition in () if self.target.foreign else private.conditions_on(sizes):
            private.assert_true(hold(condition).tensor, f"{GUARD_PREFIX}the sizes meet the conditions that were listed")
        for (param, seen), tensor in zip(self.stores, flat, strict=True):
            if (seen and self.target.differentiable) or not _is_float(tensor):
                given[param].copy_(tensor)
            else:
                without_gradient(given[param]).copy_(without_gradient(tensor))
        return output


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Held) or is_symbolic(leaf)


def _at_holes(template: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` where `template` has its holes."""
    if type(template) is Hole:
        return [tree]
    if not holes(template):
        return []
    keys = template if type(template) is dict else range(len(template))
    return [leaf for key in keys for leaf in _at_holes(template[key], tree[key])]


def _run_export(mirror: torch.nn.Module, forward: _Forward, named: dict[str, Any], keywords: list[str]) -> Any:
    """`named` are all the arguments, with the keywords last."""
    target, count = forward.target, len(named) - len(keywords)

    def method(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(self, list(args), kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *named)]
    vars(method)["__signature__"] = inspect.Signature(parameters)
    type(mirror).forward = method
    shapes = every_size(named, not target.foreign) if target.dynamic_shapes is None else target.dynamic_shapes
    args, kwargs = tuple(named.values())[:count], {name: named[name] for name in keywords}
    # Export prints its half-made graph before some errors, which a later attempt may get past.
    unprinted = contextlib.redirect_stderr(io.StringIO())
    with quietly(), unprinted, private.any_size(), private.portable_kernels(), torch.no_grad():
        return torch.export.export(mirror, args, kwargs, dynamic_shapes=shapes or None)


def _blank(leaf: Any) -> Any:
    """The example is stored in the file, and its values are no part of the model."""
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device) if isinstance(leaf, torch.Tensor) else leaf


def _take_out_writes(program: torch.export.ExportedProgram, forward: _Forward) -> list[list[int]]:
    """For another engine. Returns the position of each overwritten input, with that of the output that replaces it.

    Raises if the caller, or a later call, would miss a write.
    """
    writes, members = Writes(program, len(forward.stores)), forward.members
    params = {node: param for (node, _), (param, _) in zip(writes.pairs, forward.stores, strict=True)}
    if kept := [members.paths[params[node]] for node in writes.that_matter()]:
        raise state_refusal(members.model, kept, "this format has no state")
    inputs = [name for name, value in private.input_examples(program).items() if isinstance(value, torch.Tensor)]
    overwritten = []
    for node, value in writes.pairs:
        if node.name in inputs:
            if (output := writes.output_with(value)) is None:
                message = f"this overwrites the input `{node.name}`, which an ONNX engine can't do"
                advice = f"Return `{node.name}` too, or give the model `{node.name}.clone()` in a wrapper."
                raise Unsupported(codes.SIDE_EFFECT(message, forward.written_at[params[node]], help=advice))
            overwritten.append([inputs.index(node.name), output])
    writes.erase()
    return overwritten


def export_trace(model: Any, trace: Trace, example: Example, style: Style, target: Target) -> Exported:
    """`example` is that of `trace`, perhaps with other sizes. Raises `Unsupported`."""
    members, notes, (inner, depth) = Members(model, trace), Notes(), unwrapped(model)
    cotangents = list(filter(_is_float, leaves(eager_output(model, example)))) if target.vjp else []
    names = argument_names(model, example, len(cotangents))
    given = dict(zip(names, [*example.args, *cotangents], strict=True)) | example.kwargs
    # A file that names a class of the user's would need that class to load.
    named = plain_containers(tree_map(_blank, given))
    while True:
        notes = replace(notes, assumptions={})
        forward = _Forward(members, example, style, target, notes)
        mirror = mirror_of(inner, members.buffers(), members.assigned_paths())
        try:
            program = _run_export(mirror, forward, named, list(example.kwargs))
            break
        except Retry:
            continue
        except GradwrightError:
            raise
        except Exception as error:
            raise untraceable(f"torch.export fails ({summary(error)})", forward.where) from error
    layout = layout_of(inner, [trace], depth)
    if target.foreign:
        tensors = tensors_in((example.args, example.kwargs))
        if notes.asks_identity and len(set(map(id, tensors))) < len(tensors):
            reason = "the model asks whether two inputs are one tensor, and an engine's inputs never are"
            raise untraceable(reason, forward.where, "Ship a wrapper that takes that tensor once.")
        layout = replace(layout, asks_layout=notes.asks_layout, asks_identity=notes.asks_identity)
        layout = replace(layout, overwritten=_take_out_writes(program, forward))
    target.layouts.append(layout)
    program.graph_module.meta["custom"] = {LAYOUT: layout.as_text()}
    private.tidy(program)
    if not target.foreign:
        private.add_input_conditions(program, forward.sources.conditions(given))
    assumptions = assumed_inputs(program) + notes.of(None)
    inputs = list(private.input_examples(program))
    pairs = zip(inputs, leaves(given), strict=True)
    own = [name for name, leaf in pairs if not any(leaf is cotangent for cotangent in cotangents) and _needs_grad(leaf)]
    first = len(leaves(example.args[: len(example.args) - len(state_names(model))]))
    last = [f"new_{name}" for name in inputs[first : len(leaves(example.args))]]
    last += [f"grad_{name}" for name in own if target.vjp]
    count = len(program.graph_signature.user_outputs) - len(last)
    outputs = [f"output{index}" for index in range(count)] if count != 1 else ["output"]
    return Exported(program, notes, assumptions, inputs, outputs + last)


def _needs_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad
