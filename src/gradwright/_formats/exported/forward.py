"""The `forward` that `torch.export` sees. It replays a model's recording, and runs none of the user's code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._capture.signature import Hole, holes
from ..._capture.traces import Example, OptionalOutput
from ..._findings.finding import Location, method_at
from ..._ir.graph import GUARD_PREFIX, Call, Kind, Prim, Value, walk
from ..._ir.passes.aliases import Aliases, overwritten_by
from ..._objects.trees import as_outputs, is_table, leaves, plain_containers, tensors_in, tree_map
from ..._torch_private import tracing as private
from ..loaded.layout import Layout
from .explicit_state import unwrapped
from .members import Members, state_refusal
from .replay.attempts import Notes, unexportable
from .replay.calls import Style, calling, through_autograd
from .replay.gradients import without_gradient
from .replay.memory import Ref
from .replay.numbers import Held, compute, hold, is_symbolic
from .replay.replayer import Replayer
from .replay.sources import Sources


@dataclass(frozen=True)
class Target:
    """What kind of program is wanted."""

    vjp: bool = False
    dynamic_shapes: Any = None
    # Whether a size that is free must be at least 2.
    without_ones: bool = False
    replayer: Callable[..., Replayer] = Replayer


def is_float(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point()


def _refuse_autocast(like: torch.Tensor) -> None:
    """Eager runs a backward outside autocast. No operator asks about it, but under it this sum is rounded to 1."""
    one = like.new_ones((1, 1), dtype=torch.float32)
    private.assert_true(torch.mm(one, one) + 2.0**-12 != 1, f"{GUARD_PREFIX}autocast is off")


class Forward:
    """One attempt at the exported module's `forward`. A subclass says how a format takes and returns its values."""

    # Whether PyTorch will run the graph, with autograd and with buffers that last.
    runs_in_torch: bool

    def __init__(self, members: Members, example: Example, style: Style, target: Target, notes: Notes) -> None:
        self.members, self.trace, self.target = members, members.trace, target
        self.where = method_at(unwrapped(members.model)[0])
        # Beside each of the block's inputs, its value in the example.
        self.examples = _at_holes(self.trace.inputs, (example.args, example.kwargs))
        self.runs_autograd = target.vjp or any(
            isinstance(node, Prim) and node.name == "gradients" for node in walk(self.trace.block)
        )
        self.differentiable = self.runs_in_torch and not target.vjp
        self.replayer = target.replayer(
            notes, calling(style), self.differentiable, self.runs_autograd, self.runs_in_torch
        )
        self.sources = Sources(self.replayer)
        # What the results are made of. Filled in while they are traced.
        self.structure: Any = None
        # The inputs and members to overwrite, each with whether autograd sees that.
        self.stores: list[tuple[Value, bool]] = []
        # The last line that overwrites each of them in eager.
        self.written_at: dict[Value, Location] = {}

    def _start(self, given: dict[Value, Any]) -> list[Any]:
        block, replayer, values = self.trace.block, self.replayer, []
        starts = dict(zip(block.params, self.examples, strict=False)) | self.members.starts
        aliases, made = Aliases(block), dict[int, Ref]()
        calls = [node for node in walk(block) if isinstance(node, Call)]
        given_up = [value for call in calls for value in overwritten_by(call)]
        for param in block.params:
            value = given[param]
            if param.kind is not Kind.TENSOR and param in self.members.assigned and replayer.notes.steady_numbers:
                values.append(self._kept_steady(param, Held(value)))
                continue
            if param.kind is not Kind.TENSOR or value is None:
                values.append(Held(value) if isinstance(value, torch.Tensor) else value)
                continue
            start = starts[param]
            if replayer.notes.asks_identity and id(start) in made and param not in self.members.paths:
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

    def _kept_steady(self, param: Value, number: Any) -> Any:
        """The first value of an attribute, under a guard that `number` equals it."""
        first, replayer = self.members.starts[param], self.replayer
        text = f"`{'.'.join(self.members.paths[param])}` stays {first}"
        if (is_same := compute("eq", [number, first])) is False:
            raise unexportable(f"it would have to assume that {text}", self.where)
        replayer.require(is_same, GUARD_PREFIX + replayer.notes.assume(None, text, self.where))
        return first

    def _output(self, template: Any, results: list[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if type(leaf) is OptionalOutput:
                if type(results[leaf.present.index]) is not bool:
                    raise unexportable("whether an output is None changes from call to call", self.where)
                return fill(leaf.tensor) if results[leaf.present.index] else None
            return self.replayer.tensors(results[leaf.index]) if type(leaf) is Hole else leaf

        return plain_containers(tree_map(fill, template))

    def _stored(self, given: dict[Value, Any], starts: list[Any], results: list[Any]) -> list[torch.Tensor]:
        members, tensors, unfit = self.members, [], []
        assigned = {param: self._output(template, results) for param, template in members.assigned.items()}
        for param, start in zip(self.trace.block.params, starts, strict=True):
            cell = start.place.cell if isinstance(start, Ref) else None
            if cell and cell.written_at is not None and cell.home is None:
                self.stores.append((param, cell.recorded))
                self.written_at[param] = cell.written_at
                tensors.append(self.replayer.memory.values(cell))
            if param in assigned and param.kind is not Kind.TENSOR and self.replayer.notes.steady_numbers:
                self._kept_steady(param, assigned[param])
            elif param in assigned:
                new = assigned[param] if isinstance(assigned[param], torch.Tensor) else hold(assigned[param]).tensor
                shapes = [[private.example_of(size) for size in tensor.shape] for tensor in (new, given[param])]
                if not self.runs_in_torch and param not in members.read:
                    continue
                if shapes[0] != shapes[1] or new.dtype is not given[param].dtype or new.shape != given[param].shape:
                    unfit.append(members.paths[param])
                # Its shape stays, so if its values aren't read either, an engine without state loses nothing.
                if self.runs_in_torch or cell is None or cell.read:
                    self.stores.append((param, True))
                    tensors.append(new)
        unfit += members.wrongly_dropped(lambda template: self._output(template, results))
        if unfit:
            raise state_refusal(members.model, unfit, "an exported graph can't change the shape of a buffer")
        return tensors

    def _gradients(self, output: Any, inputs: list[torch.Tensor], cotangents: list[torch.Tensor]) -> list[torch.Tensor]:
        pairs = list(zip(filter(is_float, leaves(output)), cotangents, strict=True))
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
        results = self.replayer.run(block, starts)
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
        operands = self.operands([[given[param] for param in params], cotangents], tensors)
        flat = iter(through_autograd(self._compute, operands) if self.runs_autograd else self._compute(*operands))
        output = tree_map(lambda leaf: self.result(leaf, next(flat) if _varies(leaf) else leaf), self.structure)
        output = self.returned(output, inputs, tensors)
        for (param, seen), tensor in zip(self.stores, flat, strict=True):
            if (seen and self.differentiable) or not is_float(tensor):
                given[param].copy_(tensor)
            else:
                without_gradient(given[param]).copy_(without_gradient(tensor))
        return output

    def operands(self, operands: list[Any], tensors: list[torch.Tensor]) -> Any:
        """What the recording starts from. `tensors` are those among the file's inputs."""
        return operands

    def result(self, leaf: Any, value: Any) -> Any:
        """What the file returns for one `leaf` of the model's results, which has `value` in the graph."""
        raise NotImplementedError

    def returned(self, output: Any, inputs: list[Any], tensors: list[torch.Tensor]) -> Any:
        """What the file returns for all the results."""
        raise NotImplementedError

    def finish(self, program: torch.export.ExportedProgram, arguments: dict[str, Any], layout: Layout) -> Layout:
        """Completes `program`, and returns its layout. `arguments` are the example's."""
        raise NotImplementedError


class TorchForward(Forward):
    """The `forward` of a `.pt2` file."""

    runs_in_torch = True

    def operands(self, operands: list[Any], tensors: list[torch.Tensor]) -> Any:
        for tensor in tensors:
            # Export checks sizes, but neither ranks nor dtypes. This permutation fails on another rank.
            private.assert_metadata(tensor.permute(tuple(range(tensor.dim()))), dtype=tensor.dtype)
        if self.target.vjp:
            # Autograd would find the derivative of forward there, and not the Function's.
            return tree_map(lambda leaf: without_gradient(leaf) if is_float(leaf) else leaf, operands)
        if tensors and self.trace.uses:
            _refuse_autocast(tensors[0])
        return operands

    def result(self, leaf: Any, value: Any) -> Any:
        if type(value) is str:
            raise unexportable("it returns a string, and torch.export can't load that", self.where)
        return value.item() if isinstance(leaf, Held) else value

    def returned(self, output: Any, inputs: list[Any], tensors: list[torch.Tensor]) -> Any:
        # A program that is loaded and then decomposed forgets the conditions that it checks outside its graph.
        for condition in private.conditions_on([*inputs, *(size for tensor in tensors for size in tensor.shape)]):
            private.assert_true(hold(condition).tensor, f"{GUARD_PREFIX}the sizes meet the conditions that were listed")
        return output

    def finish(self, program: torch.export.ExportedProgram, arguments: dict[str, Any], layout: Layout) -> Layout:
        private.add_input_conditions(program, self.sources.conditions(arguments))
        return layout


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | Held) or is_symbolic(leaf)


def _at_holes(template: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` where `template` has its holes."""
    if type(template) is Hole:
        return [tree]
    if not holes(template):
        return []
    keys = template if is_table(template) else range(len(template))
    return [leaf for key in keys for leaf in _at_holes(template[key], tree[key])]
