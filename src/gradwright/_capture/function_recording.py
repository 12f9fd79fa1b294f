"""One run of a Function's forward and backward under the interpreter."""

import functools
import operator
import sys
from collections.abc import Callable, Collection, MutableMapping, MutableSequence, MutableSet, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import defined_at
from .._ir.graph import Block, Depends, Kind, Value, walk
from .._ir.passes.dead_code import prune, prune_program
from .._ir.program import NO_BACKWARD, UNHANDLED, Program
from .._ir.text import block_text
from .._objects.functions import argument_names, backward_of
from .._objects.members import identity
from .._objects.state import MISSING, Snapshot
from .._objects.trees import is_sequence, is_table, leaves
from .._torch_private.functions import is_once_differentiable
from .context import Context, Needs
from .identities import Identities
from .items import ItemReads, Items
from .nested import Prover, several
from .policy import Policy
from .purpose import Purpose
from .python.attributes import present
from .recorder import Recorder, Scope
from .signature import (
    Hole,
    can_require_grad,
    example_copy,
    fill,
    holes,
    is_ordinary,
    is_plain,
)
from .steady import origins
from .symbols import Maybe, concrete, negate, usable
from .tensors.tape import Tape
from .unseen import note_call
from .world import Read, World


@dataclass(frozen=True)
class Request:
    """A Function and its arguments. `examples` go into the holes of `template`."""

    function: Any
    template: tuple[Any, ...]
    examples: Sequence[Any]
    # The attributes, by their module's `identity` and name, that the calling model keeps in its own recording.
    model_state: frozenset[tuple[int, str]] = frozenset()
    # The names of the attributes that the user has set on these tensors.
    attributes: frozenset[str] = frozenset()
    # Whether the programs may be lowered for second derivatives.
    twice: bool = False
    # The caller's own tensors, where `examples` has copies of them.
    originals: Sequence[Any] | None = None
    # That of the model which is being shipped. None under `gw.compile`.
    purpose: Purpose | None = None
    # The keys of its stand-ins that have been met.
    replaced: set[Any] = field(default_factory=set)
    # Says whether the value of a hole is the same in each call of that model.
    is_steady: Callable[[int], bool] = lambda index: False

    @property
    def needs_backward(self) -> bool:
        return self.purpose is None or self.purpose.gradients

    @property
    def arguments(self) -> Sequence[Any]:
        """What the caller has passed for each hole."""
        return self.examples if self.originals is None else self.originals

    @property
    def tracked(self) -> list[int]:
        return [arg.index for arg in self.template if type(arg) is Hole and arg.kind is Kind.TENSOR]


def _changeable(arg: Any) -> list[Any]:
    """The containers in an argument whose items could be replaced. Reads of an object's attributes are logged."""
    if type(arg) is functools.partial:
        return _changeable((arg.args, arg.keywords))
    if is_sequence(arg) or is_table(arg):
        inner = [part for item in (arg.values() if is_table(arg) else arg) for part in _changeable(item)]
        return inner if isinstance(arg, tuple) else [arg, *inner]
    is_array = type(arg) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return [arg] if is_array or issubclass(type(arg), MutableMapping | MutableSequence | MutableSet) else []


class _FunctionRecorder(Recorder):
    tape: Tape
    is_steady_input: Callable[[int], bool]
    may_stay_python, is_shipped = True, False

    def __init__(
        self, policy: Policy, world: World, flags: dict[int, bool], identities: Identities, arguments: Sequence[Any]
    ) -> None:
        super().__init__(policy)
        self.world, self.flags, self.identities, self.arguments = world, flags, identities, arguments
        self.lifted = identities.lifted
        self.forward = self.scopes[0]
        # The attributes that the user's tensors have and our copies don't, and those that were asked for in vain.
        self.attributes: frozenset[str] = frozenset()
        self.absent: set[str] = set()
        self.flags_read: dict[int, bool] = {}
        # Each residual's value in forward, its parameter in backward, and whether it was saved.
        self.residuals: list[tuple[Value, Value, bool]] = []
        self.imported: dict[Value, Value] = {}
        self.tape = Tape(self, self.origin, self.check_local)
        self.outputs: list[Value] = []
        # The notes on handlers that are left out.
        self.lost_in_forward: list[str] = []
        self.lost_in_backward: list[str] = []

    @property
    def in_backward(self) -> bool:
        return self.scopes[0] is not self.forward

    def refuse(self, code: codes.Code, message: str, help: str = "") -> None:
        if code in (codes.ESCAPE, codes.IMPURE) and self.may_stay_python:
            help = f'{help or code.help} Or keep it as Python, with backend="python".'
        if self.in_backward and self.is_shipped:
            help = f"{help or code.help} For a file that is only for inference, pass order=0."
        super().refuse(code, message, help)

    def note_lost_handler(self) -> None:
        self.note(f"{UNHANDLED}, in backward" if self.in_backward else UNHANDLED)
        (self.lost_in_backward if self.in_backward else self.lost_in_forward).append(self.notes[-1])

    def stays(self, params: set[Value]) -> bool:
        inputs, found = self.forward.block.params[: len(self.arguments)], set()
        for param in params:
            sources = origins(self.origin(param), [self.forward.block])
            found |= {param} if sources is None else sources
        return bool(found) and all(value in inputs and self.is_steady_input(inputs.index(value)) for value in found)

    def add_lifted(self, tensor: torch.Tensor) -> Value:
        value = Value(Kind.TENSOR)
        self.parameter(value, example_copy(tensor), self.forward)
        self.bind(tensor, value)
        return value

    def lift(self, tensor: torch.Tensor) -> Value | None:
        if tensor not in self.world or not is_ordinary(tensor):
            return None
        self.identities.note_reached(tensor, self.arguments, self.world)
        self.lifted.append(tensor)
        return self.add_lifted(tensor)

    def differentiate_by(self, tensors: Sequence[torch.Tensor]) -> None:
        if any(self.origin(self.arg(tensor)) in self.forward.block.params for tensor in tensors):
            self.identities.note_differentiated(self.arguments)

    def held_as(self, index: int, copy: torch.Tensor, earlier: Sequence[Any]) -> Any:
        """What the Function gets for a tensor argument, which is `copy` in the recording."""
        if index in self.identities.repeats:
            return earlier[self.identities.repeats[index]]
        tensor = self.identities.shared.get(index, copy)
        if self.known_value(tensor) is None:
            self.bind(tensor, self.arg(copy))
        return tensor

    def residual(self, value: Value, *, saved: bool) -> Any:
        param = Value(value.kind, value.depends, value.name)
        self.residuals.append((value, param, saved))
        # Backward may differentiate with respect to it.
        with self.watch(False), torch.enable_grad():
            holder = self.define(param, self.examples[value], scope=self.scopes[0])
        # A graph that forward has built leads to the tensor itself, and not to its new stand-in.
        self.examples[param] = self.examples[value]
        return holder

    def origin(self, value: Value) -> Value:
        """The value in forward that `value` is the residual of, or else `value`."""
        return next((source for source, param, _ in self.residuals if param is value), value)

    def check_local(self, value: Value) -> None:
        """`backward()` has reached `value`. Beyond the Function's own leaves, it would add to others' `.grad`."""
        inputs = self.forward.block.params
        if value.dtype is None or not (value.dtype.is_floating_point or value.dtype.is_complex):
            return
        if value in inputs and inputs.index(value) in self.flags:
            outside = self.read_flag(inputs.index(value))
        elif value in inputs:
            source = next((tensor for tensor in self.identities.outside if self.known_value(tensor) is value), None)
            may_train = source is None or isinstance(source, torch.nn.Parameter) or source.requires_grad
            outside = may_train and bool(self.fact("requires_grad", self.examples[value]))
        else:
            outside = value in self.outputs
        if outside:
            message = "backward() inside a Function adds to the .grad of a tensor from outside, such as a parameter"
            advice = "Pass that tensor to apply, and return its gradient from torch.autograd.grad."
            raise self.stop(codes.SIDE_EFFECT, message, advice)

    def import_value(self, value: Value) -> Value | None:
        if self.home(value) is not self.forward:
            raise self.stop(codes.SIDE_EFFECT, "backward reads what an earlier backward left on ctx")
        if value not in self.imported:
            self.residual(value, saved=False)
            self.imported[value] = self.residuals[-1][1]
        return self.imported[value]

    def read_flag(self, index: int) -> bool:
        return self.flags_read.setdefault(index, self.flags[index])

    def requires_grad(self, tensor: torch.Tensor) -> Any:
        value, inputs = self.origin(self.arg(tensor)), self.forward.block.params
        if value in inputs and inputs.index(value) in self.flags:
            return self.read_flag(inputs.index(value))
        return self.tape.requires_grad(tensor) or super().requires_grad(tensor)

    def grad_enabled(self) -> Any:
        return super().grad_enabled() if self.in_backward else bool(self.grad_mode)

    def read_identity(self, what: str) -> None:
        self.refuse(codes.CONSTRUCT, f"{what} can't be seen from a compiled Function", "Pass it as an argument.")

    def read_attribute(self, name: str) -> None:
        if name == "__dict__" or name in self.attributes:
            self.read_identity(f"a tensor's own attribute .{name}")
        self.absent.add(name)


class FunctionRecording(ItemReads):
    """Records `request` with these `requires_grad` flags. It adds what it finds out to `identities`."""

    recorder: _FunctionRecorder

    def __init__(
        self, request: Request, policy: Policy, flags: dict[int, bool], identities: Identities, prove: Prover
    ) -> None:
        world = World()
        super().__init__(_FunctionRecorder(policy, world, flags, identities, request.arguments), world)
        self.request, self.recorder.attributes = request, request.attributes
        self.recorder.is_steady_input = request.is_steady
        self.suspect = defined_at(request.function.forward)
        self.prove = prove
        if request.purpose is not None:
            self.stand_ins, self.replaced, self.is_shipping = request.purpose.stand_ins, request.replaced, True
            self.recorder.may_stay_python, self.recorder.is_shipped = request.purpose.in_torch, True
        self.roots.append(self.recorder.tape.grads)
        # What backward may find changed, since it runs later: values from outside, and containers among the arguments.
        self.late_reads: list[Read] = []
        self.kept_arguments: list[tuple[int, Any]] = []
        self.follow_items()
        self._ids_of_copies: set[int] = set()
        self.backward_error: Exception | None = None
        # How many tensors eager saves for backward. None if that varies from call to call.
        self.saved_count: int | None = None
        # What `apply` returns, with a hole for each tensor, and the example's tensors.
        self.output_template: Any = MISSING
        self.output_examples: list[torch.Tensor] = []

    def natively(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.recorder.watch(False):
            note_call(self.world, function, [*args, *kwargs.values()])
            if self._asks_identity(function, args):
                self.recorder.read_identity("which tensor this is")
        return super().natively(function, *args, **kwargs)

    def _asks_identity(self, function: Any, args: Sequence[Any]) -> bool:
        """As `table[id(x)]` and `x in table` do. The recording has a copy of `x`, which no outside table holds."""

        def is_copy(value: Any) -> bool:
            return issubclass(type(value), torch.Tensor) and value not in self.world

        if function is id:
            self._ids_of_copies.update(id(arg) for arg in args if is_copy(arg))
        if function is not operator.getitem and function is not operator.contains:
            args = [getattr(function, "__self__", None), *args]
        if len(args) < 2 or not issubclass(type(args[0]), dict | set | frozenset) or args[0] not in self.world:
            return False
        return any(is_copy(key) or (type(key) is int and key in self._ids_of_copies) for key in leaves(args[1]))

    def read_state(self, module: torch.nn.Module, name: str) -> Any:
        if (identity(module), name) in self.request.model_state:
            self.recorder.refuse(
                codes.SIDE_EFFECT, f"a Function reads `{name}`, which the model changes", "Pass it as an argument."
            )
        return MISSING

    def _arguments(self) -> tuple[Any, ...]:
        request, recorder = self.request, self.recorder
        names = argument_names(request.function, len(request.template))
        holders: list[Any] = []
        for position, arg in enumerate(request.template):
            for hole in holes(arg):
                example, name = request.examples[hole.index], names[position]
                depends = {Kind.TENSOR: Depends.SIZES, Kind.DEVICE: Depends.TYPES}.get(hole.kind, Depends.SCALARS)
                if hole.kind is Kind.TENSOR:
                    if not is_ordinary(example):
                        raise recorder.stop(codes.SIGNATURE, f"`{name}` is not a plain dense tensor")
                    example = example_copy(example, recorder.flags.get(hole.index, False))
                elif hole.kind is Kind.FLOAT:
                    example = float(example)
                elif hole.kind is Kind.DEVICE:
                    example = torch.device(str(example))
                holder = recorder.parameter(Value(hole.kind, depends, name), example)
                holders.append(recorder.held_as(hole.index, holder, holders) if hole.kind is Kind.TENSOR else holder)
        for tensor in recorder.lifted:
            recorder.add_lifted(tensor)
        args: tuple[Any, ...] = fill(request.template, concrete(holders) if recorder.policy.concrete else holders)
        self.world.add([arg for arg, given in zip(args, request.template, strict=True) if type(given) is not Hole])
        return args

    def _outputs(self, returned: Any) -> list[torch.Tensor]:
        tensors: list[torch.Tensor] = []
        template = []
        for output in map(present, several(returned)):
            if isinstance(output, torch.Tensor):
                template.append(Hole(len(tensors), Kind.TENSOR))
                tensors.append(output)
            elif all(map(is_plain, leaves(concrete(output)))):
                template.append(concrete(output))
            else:
                raise self.recorder.stop(
                    codes.SIGNATURE,
                    f"{self.request.function.__name__}.forward returns a {output.__class__.__name__}",
                    "Return a tensor, or a flat tuple of tensors.",
                )
        if not tensors:
            raise self.recorder.stop(codes.SIGNATURE, f"{self.request.function.__name__}.forward returns no tensor")
        self.output_template = tuple(template) if isinstance(returned, tuple) else template[0]
        self.output_examples = [self.recorder.example(tensor) for tensor in tensors]
        return tensors

    def record(self) -> Program:
        request, recorder = self.request, self.recorder
        with self.running(), torch.no_grad():
            args = self._arguments()

            def needs(position: int) -> bool:
                arg = request.template[position]
                return type(arg) is Hole and arg.index in recorder.flags and recorder.read_flag(arg.index)

            context = Context(Needs(len(args), needs))
            self.roots.append(context)
            outputs = self._outputs(self.run_forward(request.function, context, args))
            marked = [recorder.arg(present(tensor)) for tensor in usable(context.non_differentiable)]
            differentiable = tuple(can_require_grad(o) and recorder.arg(o) not in marked for o in outputs)
            self._guard_integer_outputs([o for o in outputs if recorder.arg(o) not in marked])
            dirty = [recorder.arg(present(tensor)) for tensor in usable(context.dirty_tensors)]
            materialize = bool(context.materialize_grads)
            forward = recorder.forward.block
            forward.results, recorder.outputs = list(recorder.arg(outputs)), list(recorder.arg(outputs))
            # An absent tensor goes into backward as it is, beside the flag that says so.
            to_save = [(item, recorder.arg(item.tensor if type(item) is Maybe else item)) for item in context.to_save]
            if not any(type(item) is Maybe for item, _ in to_save):
                self.saved_count = sum(value is not None for _, value in to_save)
            # Autograd itself looks these up.
            for name in ("setup_context", "backward", "vjp"):
                self.world.read(request.function, name, getattr(request.function, name))
            kept, start = Snapshot().add(context), len(self.world.log)
            self.follow_items()
            backward = self._backward_twice(context, to_save, differentiable, materialize)
            self._note_late_reads(args, kept, start)

        for node in walk(forward):
            # Gradients are off in a forward, unless it turns them on.
            node.grad_mode = node.grad_mode or None
        forward.results += [source for source, _, _ in recorder.residuals]
        backward.results += [None] * (len(forward.params) - len(backward.results))
        program = Program(
            request.function.__name__,
            defined_at(request.function.forward),
            forward,
            backward,
            differentiable,
            saved=tuple(saved for _, _, saved in recorder.residuals),
            tracked=frozenset(request.tracked),
            dirty=frozenset(i for i, value in enumerate(forward.params) if value in dirty),
            needs=tuple(recorder.flags_read.items()),
            materialize_grads=materialize,
            once_differentiable=request.needs_backward and is_once_differentiable(backward_of(request.function)),
            forward_only=not request.needs_backward and any(differentiable),
            nested_call=self.nested_call,
            notes=tuple(dict.fromkeys(recorder.notes)),
            lost_in_forward=tuple(recorder.lost_in_forward),
            lost_in_backward=tuple(recorder.lost_in_backward),
        )
        # The examples are as large as the user's tensors, and the cycles that hold this object would keep them.
        recorder.examples.clear()
        return prune_program(program)

    def _note_late_reads(self, args: tuple[Any, ...], kept: Snapshot, start: int) -> None:
        """`kept` is all that `ctx` led to, and `start` the number of reads, when backward began."""
        late = set(self.world.log[start:])
        for key, read in self.world.reads.items():
            is_kept = isinstance(read.value, Collection) and not torch.is_tensor(read.value) and read.value in kept
            # A dict's `get` would stand for the whole dict.
            is_picking = read.name == "get" and type(self.part_read(read.owner)) is Items and not read.is_global
            if (key in late or is_kept or self.leads_to_read(read.value)) and not is_picking:
                self.late_reads.append(replace(read, value=self.part_read(read.value)))
        for position, (arg, given) in enumerate(zip(args, self.request.template, strict=True)):
            if type(given) is not Hole and any(part in kept for part in _changeable(arg)):
                self.kept_arguments.append((position, self.part_read(arg)))

    def _guard_integer_outputs(self, outputs: list[torch.Tensor]) -> None:
        """An output that is an integer only because an input is would need a gradient for other inputs."""
        dtypes = {e.dtype for e in self.request.examples if isinstance(e, torch.Tensor) and not can_require_grad(e)}
        for output in outputs:
            if output.dtype in dtypes:
                floating = self.recorder.fact("is_floating_point", output)
                self.recorder.guard(
                    negate(floating), f"the output {self.recorder.name_of(output)} is not floating-point"
                )

    def _backward_twice(self, context: Context, *details: Any) -> Block:
        """Record backward. If it changed `ctx`, a second backward over a retained graph must still do the same."""
        recorder = self.recorder
        self.suspect = defined_at(backward_of(self.request.function))
        before = Snapshot(exclude=self.world.snapshot).add(context, recorder.tape.grads)
        cuts, leaves = list(recorder.tape.cuts), dict(recorder.tape.leaves)
        block = self._backward(context, *details)
        changes = [
            slot for slot, old in before.changes() if slot.container is not recorder.tape.grads or old is not MISSING
        ]
        if self.backward_error is None and changes and not recorder.findings:
            first, recorder.tape.cuts, recorder.tape.leaves = recorder.residuals, cuts, leaves
            again = self._backward(context, *details)
            if self.backward_error is None and block_text(prune(again)) != block_text(prune(block)):
                recorder.refuse(codes.SIDE_EFFECT, "backward changes ctx, so that a second backward would differ")
            recorder.residuals, self.backward_error = first, None
        return block

    def _backward(
        self, context: Context, to_save: list[tuple[Any, Any]], differentiable: tuple[bool, ...], materialize: bool
    ) -> Block:
        recorder = self.recorder
        recorder.scopes, recorder.residuals, recorder.imported = [Scope(Block())], [], {}
        recorder.grad_mode = None
        block = recorder.scopes[0].block
        unpacked: list[Any] = []

        def unpack() -> tuple[Any, ...]:
            for item, value in to_save[len(unpacked) :]:
                tensor = value and recorder.residual(value, saved=True)
                unpacked.append(Maybe(tensor, item.present) if type(item) is Maybe else tensor)
            return tuple(unpacked)

        context.unpack_saved = unpack
        generator, grads = torch.Generator().manual_seed(0), []
        for example, flows in zip(self.output_examples, differentiable, strict=True):
            seed = torch.randn(example.shape, generator=generator).to(example) if flows else torch.zeros_like(example)
            grad = recorder.parameter(Value(Kind.TENSOR), seed)
            if not materialize and (not flows or sum(differentiable) > 1):
                grad = Maybe(grad, recorder.fact("is_present", grad)) if flows else None
            grads.append(grad)
        try:
            if any(differentiable) and not self.request.needs_backward:
                block.results = self._no_gradients(block.params[differentiable.index(True)])
            elif any(differentiable):
                block.results = self._gradients(context, grads)
        except Exception as error:
            # If eager's backward raises too, that is part of the Function. The cross-check decides.
            self.backward_error = error
            block.nodes, recorder.residuals = [], []
            recorder.guard(False, f"backward raises {type(error).__name__}", mirrors_raise=True)
        block.params = [param for _, param, _ in recorder.residuals] + block.params
        return block

    def _no_gradients(self, grad: Value) -> list[Any]:
        """A backward that raises. Its results only say which inputs it is reached from."""
        self.recorder.guard(False, NO_BACKWARD, mirrors_raise=True)
        pairs = enumerate(self.request.examples)
        return [grad if index in self.request.tracked and can_require_grad(e) else None for index, e in pairs]

    def _gradients(self, context: Context, grads: list[Any]) -> list[Any]:
        request, recorder = self.request, self.recorder
        per_output = [grads[o.index] if type(o) is Hole else None for o in several(self.output_template)]
        self.may_differentiate = not is_once_differentiable(backward_of(request.function))
        given = self.run_backward(request.function, context, per_output, len(request.template))
        results: list[Any] = [None] * len(request.examples)
        for arg, grad in zip(request.template, given, strict=False):
            if type(arg) is Hole and arg.kind is Kind.TENSOR:
                if not (grad is None or type(grad) is Maybe or isinstance(grad, torch.Tensor)):
                    raise TypeError(f"backward returned a {grad.__class__.__name__} as a gradient")
                results[arg.index] = recorder.arg(grad.tensor if type(grad) is Maybe else grad)
            elif present(grad) is not None:
                raise RuntimeError("backward returned a gradient for an argument that is not a tensor")
        if self.may_differentiate and recorder.tape.escapes(results):
            self.nested_call = self.nested_call or self.first_cut
        return results
