"""One run of a model's method under the interpreter."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from .._findings import codes
from .._findings.finding import NOWHERE, Finding, Location, defined_at, method_at
from .._ir.graph import NUMBERS, Call, Depends, Kind, Node, Value, used_in, walk
from .._ir.passes.aliases import Aliases, overwritten_by
from .._ir.passes.dead_code import without_unread_writes
from .._objects.members import Path, attribute_of, has_mode, identity, item_name, modules_of, tensors_of
from .._objects.state import MISSING, Snapshot
from .._objects.trees import held_tensors, is_holder, is_sequence, is_table, leaves, rebuild, tree_map
from .._torch_private.functions import tensor_hooks
from .._torch_private.modules import module_parts
from . import hooks
from .advice import Stack, with_way_out
from .bookkeeping import Leftovers
from .function import FunctionRefused
from .function_recording import Request
from .model_writes import ModelWrites
from .policy import Policy
from .python.attributes import present
from .recorder import Recorder, Refused
from .sequences import SymList, SymSeq
from .signature import (
    Hole,
    argument_template,
    can_require_grad,
    example_copy,
    fill,
    holes,
    is_ordinary,
    is_plain,
    own_attributes,
    positional_arguments,
    punch,
    template_key,
)
from .symbols import Maybe, Poison, Sym, Symbolic, concrete, convert, number_kind, usable
from .text import Text, spelled
from .traces import Knowledge, OptionalOutput, State, Trace, Use
from .world import World

_PLAIN_HOOK = "Have it only compute with torch operations, or ship with order=0."


def outline(value: Any) -> Any:
    """An example without its data."""
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, torch.Tensor) else value


def specifics(examples: Sequence[Any], level: Depends) -> tuple[Any, ...]:
    """What guards of this level can see of some arguments."""

    def of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape if level >= Depends.SIZES else value.dim()
        return repr(value) if level >= Depends.SCALARS else len(value) if isinstance(value, list) else None

    return tuple(map(of, examples))


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """It is a leaf only if `tensor` is, since autograd lets no leaf be overwritten."""
    return example_copy(tensor) if tensor.is_leaf else example_copy(tensor).clone()


class _ModelRecorder(Recorder):
    def __init__(self, policy: Policy, world: World, model: Any, trace: Trace, states: Collection[Path]) -> None:
        super().__init__(policy)
        self.world, self.trace, self.takes_packed_weights = world, trace, True
        # A state may hold the same tensor as another attribute, but only until it is assigned.
        self.paths = {id(tensor): path for path, tensor in tensors_of(model).items() if path not in states}
        self._lifted: dict[Value, torch.Tensor] = {}
        self.stack: Callable[[], Stack] = tuple
        self.on_hook: Callable[[torch.Tensor, Any], None] = super().add_hook
        # Whether the first finding ends the recording. Otherwise it goes on, to find them all.
        self.stops_at_once = False
        self.has_read_identity = False
        # Says whether a member is likely to keep its value. With None, no value is ever fixed.
        self.is_at_rest: Callable[[Path | torch.Tensor], bool] | None = None
        # The members that were relied on to, each with the line that did so.
        self.taken_as_steady: dict[Value, tuple[Path | torch.Tensor, Location]] = {}
        # Sees each operator before it runs.
        self.before_run: Callable[[Node], None] = lambda node: None

    def run(self, node: Node) -> list[Any]:
        self.before_run(node)
        return super().run(node)

    def report(self, finding: Finding) -> None:
        super().report(with_way_out(finding, self.stack()))
        if self.stops_at_once:
            raise Refused

    def read_identity(self, what: str) -> None:
        self.has_read_identity = True

    def add_hook(self, tensor: torch.Tensor, hook: Any) -> None:
        self.on_hook(tensor, hook)

    def has_made(self, tensor: torch.Tensor) -> bool:
        value = self.known_value(tensor)
        return value is not None and value not in self._lifted

    def member(self, source: Path | torch.Tensor, kind: Kind, example: Any) -> Any:
        if kind is Kind.TENSOR and not is_ordinary(example):
            raise self.stop(codes.SIGNATURE, "a tensor used here is not a plain dense one, or is not yet initialised")
        self.trace.members.append(source)
        name = source[-1] if isinstance(source, tuple) else ""
        depends = Depends.SIZES if kind is Kind.TENSOR else Depends.DATA
        return self.parameter(Value(kind, depends, name), _copied(example) if kind is Kind.TENSOR else example)

    def lift(self, tensor: torch.Tensor) -> Value | None:
        if tensor not in self.world:
            return None
        value = self.known_value(self.member(self.paths.get(id(tensor), tensor), Kind.TENSOR, tensor))
        assert value is not None
        self.bind(tensor, value)
        self._lifted[value] = tensor
        return value

    def stays(self, params: set[Value]) -> bool:
        inputs = self.scopes[0].block.params[len(self.trace.input_examples) :]
        members = dict(zip(inputs, self.trace.members, strict=True))
        if not (self.is_at_rest and all(param in members and self.is_at_rest(members[param]) for param in params)):
            return False
        for param in params:
            self.taken_as_steady.setdefault(param, (members[param], self.locate()))
        return True

    def original(self, holder: Any) -> Any:
        """The object that eager would have in place of `holder`, in the example."""
        value = self.known_value(holder)
        if value not in self.same_in_example:
            return holder
        first = self.same_in_example[value]
        return self._lifted[first] if first in self._lifted else self.examples.get(first, holder)

    def use_autograd(self, create_graph: bool) -> None:
        self.trace.differentiates |= create_graph


class ModelRecording(ModelWrites):
    """Fills in `trace`. `seeds` are the tensors that the optional attributes hold at the start."""

    recorder: _ModelRecorder
    names_calls = is_shipping = True

    def __init__(
        self, model: Any, trace: Trace, knowledge: Knowledge, policy: Policy, seeds: dict[Path, torch.Tensor]
    ) -> None:
        world = World()
        super().__init__(_ModelRecorder(policy, world, model, trace, knowledge.states), world, model)
        self.recorder.stack, self.recorder.on_hook = self.stack, self._add_hook
        self.recorder.is_at_rest = self._is_at_rest if self.is_shipping else None
        self.stand_ins, self.replaced = knowledge.purpose.stand_ins, knowledge.replaced
        self.model, self.trace, self.knowledge, self.seeds = world.add(model), trace, knowledge, seeds
        self.modules = dict(modules_of(model))
        self.paths = {identity(module): path for path, module in self.modules.items()}
        self.suspect = method_at(model, trace.example.method)
        trace.findings, trace.notes = self.recorder.findings, self.recorder.notes
        # Assigned attributes live here, so the model itself is never written to.
        self.overlay: dict[Path, Any] = {}
        # Those that have been assigned for certain, and those that may have been, in staged code.
        self.assigned: set[Path] = set()
        self._touched: set[Path] = set()
        # For each call of a Function: the model's own objects that its backward will read, as they were.
        self._kept: list[tuple[Snapshot, Location]] = []
        self.roots.append(self.overlay)

    def _real(self, path: Path) -> Any:
        return attribute_of(self.modules[path[:-1]], path[-1], MISSING)

    def _is_at_rest(self, member: Path | torch.Tensor) -> bool:
        """A file is of no use for training if an optimizer's step breaks it."""
        is_training = not isinstance(member, tuple) or getattr(self.modules[member[:-1]], "training", True)
        held = self._real(member) if isinstance(member, tuple) else member
        return not (is_training and getattr(held, "requires_grad", False))

    def _unsteady(self) -> list[Finding]:
        """For the members that were taken as steady, and that the call itself changes."""
        if not self.recorder.taken_as_steady:
            return []
        block = self.recorder.scopes[0].block
        aliases, written = Aliases(block), [value for node in walk(block) for value in overwritten_by(node)]
        return [
            codes.ESCAPE("a tensor's data leaves PyTorch here, and each call of the model changes that data", where)
            for param, (member, where) in self.recorder.taken_as_steady.items()
            if (isinstance(member, tuple) and member in self._touched) or aliases.overlap(param, written)
        ]

    def is_followed(self, module: torch.nn.Module, name: str) -> bool:
        path = (*self.paths[identity(module)], name)
        return path in self.knowledge.states or path in self.knowledge.tuples

    def read_state(self, module: torch.nn.Module, name: str) -> Any:
        if identity(module) not in self.paths:
            return MISSING
        path = (*self.paths[identity(module)], name)
        if name == "training" and has_mode(module):
            self.trace.training[path[:-1]] = module.training
        if path in self.knowledge.tuples:
            items = [self.read_state(module, item_name(name, i)) for i in range(self.knowledge.tuples[path])]
            items = [present(usable(item)) for item in items]
            # An item that has only been assigned its own value is not followed.
            items = [attribute_of(module, item_name(name, i)) if x is MISSING else x for i, x in enumerate(items)]
            return tuple(items) if isinstance(items[0], torch.Tensor) else items[0]
        state = self.knowledge.states.get(path)
        if state and state.optional and path not in self.assigned:
            self.trace.filled[path] = path in self.seeds
        value = self.overlay.get(path, MISSING)
        if value is _UNSET:
            raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
        return value

    def write_state(self, module: torch.nn.Module, name: str, value: Any) -> bool:
        if identity(module) not in self.paths or self.was_written(module, name):
            return False
        path, value = (*self.paths[identity(module)], name), present(value)
        real = self._real(path)
        is_followed = path in self.overlay or path in self.knowledge.tuples
        if not is_followed and (value is real or (is_plain(value) and template_key(value) == template_key(real))):
            return True
        if _is_tuple_of_tensors(value) or path in self.knowledge.tuples:
            return self._write_tuple(module, path, value)
        parts = module_parts(module)
        state = _widened(self.knowledge.states.get(path), real, value)
        is_buffer = parts.buffers.get(name) is not None and name not in parts.non_persistent
        if state is None or name == "training" or name in parts.parameters or (state.optional and is_buffer):
            return False
        self.knowledge.states[path] = state
        self._touched.add(path)
        if len(self.recorder.scopes) == 1:
            self.assigned.add(path)
        self.overlay[path] = convert(value, state.kind) if state.kind is not Kind.TENSOR else value
        return True

    def _write_tuple(self, module: torch.nn.Module, path: Path, value: Any) -> bool:
        count = self.knowledge.tuples[path] if path in self.knowledge.tuples else len(value)
        fits = [
            held is None or held is MISSING or (_is_tuple_of_tensors(held) and len(held) == count)
            for held in (value, self._real(path))
        ]
        if not all(fits) or value is MISSING or path in self.knowledge.states:
            return False
        self.knowledge.tuples[path] = count
        items = enumerate(value or [None] * count)
        return all(self.write_state(module, item_name(path[-1], index), item) for index, item in items)

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        holders: list[Any] = []
        given = positional_arguments(function, args, kwargs)
        template = argument_template(_settled(given), self._kind_of, holders)
        examples = [recorder.example(holder) for holder in holders]
        try:
            use = self._capture(function, template, examples, holders)
        except FunctionRefused as refusal:
            if function is hooks.Hook:
                raise
            findings = [with_way_out(finding, self.stack(), function) for finding in refusal.findings]
            self.trace.function_findings += findings
            recorder.findings += findings
            if refusal.output is MISSING:
                raise Refused from None
            return refusal.output
        captured = use.captured
        self.world.ran_unseen |= captured.ran_unseen or any(read.name == "training" for read in captured.reads)
        identities = captured.identities
        same = [(holders[index], tensor) for index, tensor in identities.shared.items()]
        for first, second in same + [(holders[index], holders[other]) for index, other in identities.repeats.items()]:
            if first is not second:
                text = f"{function.__name__} is given {recorder.name_of(second)} itself"
                recorder.guard(recorder.prim("is_same", first, second), text)
        kept = [given[position] for position in captured.kept_arguments]
        kept += [read.owner for read in captured.late_reads if not read.is_global]
        self._kept.append((Snapshot(exclude=self.world.snapshot).add(*kept), self.location()))
        for tensor in captured.lifted:
            if recorder.known_value(tensor) is None:
                self.world.add(tensor)
        node = Call(recorder.arg([*holders, *captured.lifted]), [], self.location(), captured.programs)
        outputs = recorder.run(node)
        self.trace.uses[node] = Use(captured, [outline(example) for example in examples])
        node.results = [Value(Kind.TENSOR, output.depends) for output in captured.programs[0].outputs]
        results = [recorder.define(value, output) for value, output in zip(node.results, outputs, strict=True)]
        return fill(captured.output_template, results)

    def _through_hook(self, tensor: torch.Tensor, hook: Any, *, is_parameter: bool = False) -> None:
        """From here on, `tensor` stands for itself with `hook` on its gradient."""
        recorder, where = self.recorder, self.location() if defined_at(hook) == NOWHERE else defined_at(hook)
        self.trace.departs = True
        try:
            hooked = self.apply_function(hooks.Hook, [tensor, hook], {})
        except FunctionRefused as refusal:
            cause = refusal.findings[0]
            message = f"a file can't carry this gradient hook: {cause.message}"
            return recorder.report(codes.HOOK(message, self.location() if self.frames else where, help=_PLAIN_HOOK))
        call = recorder.scopes[-1].block.nodes[-1]
        assert isinstance(call, Call)
        if is_parameter and not all(map(hooks.is_linear, call.programs)):
            message = "this hook isn't linear, and a parameter's hook sees the sum of the gradients of all calls"
            recorder.report(codes.HOOK(message, where, help="Apply it to `.grad` before the optimizer's step."))
        recorder.bind(tensor, recorder.arg(hooked))

    def _add_hook(self, tensor: torch.Tensor, hook: Any) -> None:
        recorder, purpose = self.recorder, self.knowledge.purpose
        if not (purpose.gradients or purpose.autograd):
            return
        value = recorder.arg(tensor)
        if reason := hooks.obstacle(recorder, value):
            return recorder.refuse(codes.HOOK, f"a file can't carry this gradient hook: {reason}")
        scopes, depth = recorder.scopes, recorder.scopes.index(recorder.home(value)) + 1
        if depth == len(scopes):
            recorder.guard(
                recorder.requires_grad(tensor), "a hook is put on a tensor with no gradient", mirrors_raise=True
            )
        recorder.scopes = scopes[:depth]
        try:
            self._through_hook(tensor, hook)
        finally:
            recorder.scopes = scopes

    def _hook_parameters(self) -> None:
        """The hooks that are in place before the model runs."""
        for path, tensor in tensors_of(self.model).items() if self.knowledge.purpose.autograd else ():
            before, after = tensor_hooks(tensor)
            if before and self.knowledge.purpose.shares_parameters and self.knowledge.purpose.gradients:
                message = f"the result would share `{'.'.join(path)}` with the model, and so run its hook twice"
                self.recorder.report(codes.HOOK(message, defined_at(before[0]), help="Use gw.ship and gw.load."))
                continue
            # Backward meets the last of these first.
            for hook in [*reversed(before), *(() if self.knowledge.purpose.gradients else after)]:
                self._through_hook(tensor, self.world.add(hook), is_parameter=True)
            for hook in after if self.knowledge.purpose.gradients else ():
                message = f"the hook on `{'.'.join(path)}` runs after its gradient is stored, and a file can't carry it"
                self.recorder.report(codes.HOOK(message, defined_at(hook), help="Put it on the loaded model's tensor."))

    def hooked_module(self, module: torch.nn.Module, found: list[Any], output: Any) -> Any:
        if self.knowledge.purpose.gradients:
            return super().hooked_module(module, found, output)
        self.trace.departs = True

        def ended(leaf: Any) -> Any:
            is_reached = self.knowledge.purpose.autograd and can_require_grad(leaf)
            return self.apply_function(hooks.Hook, [leaf, None], {}) if is_reached else leaf

        return tree_map(ended, output)

    def _kind_of(self, leaf: Any) -> Kind | None:
        if type(leaf) is Sym or type(leaf) is SymSeq:
            return leaf.value.kind
        return Kind.DEVICE if type(leaf) is torch.device and self.recorder.known_value(leaf) is not None else None

    def _capture(self, function: Any, template: tuple[Any, ...], examples: list[Any], holders: list[Any]) -> Use:
        attributes = own_attributes(holders)
        paths = [*self.knowledge.states, *self.knowledge.tuples]
        state = frozenset((identity(self.modules[path[:-1]]), path[-1]) for path in paths)
        known = self.knowledge.functions.setdefault((function, template_key(template), len(state), attributes), [])
        for use in known:
            level = use.captured.specific_to
            if level < Depends.DATA and specifics(use.examples, level) == specifics(examples, level):
                return use

        def is_steady(holder: Any) -> bool:
            return not isinstance(self.recorder.arg(holder), Value) or self.recorder.is_steady(holder)

        use = Use(
            self.knowledge.capture(
                Request(
                    function,
                    template,
                    examples,
                    state,
                    attributes,
                    twice=self.knowledge.purpose.twice,
                    originals=[*map(self.recorder.original, holders)],
                    purpose=self.knowledge.purpose,
                    replaced=self.replaced,
                    is_steady=lambda index: is_steady(holders[index]),
                )
            ),
            list(map(outline, examples)),
        )
        # An object that the model has just made may be changed before the next call, and so may what it holds.
        lasting = all(is_plain(leaf) or leaf in self.world.snapshot for leaf in leaves(template))
        identities = use.captured.identities
        follows_mode = any(read.name == "training" for read in use.captured.reads)
        if lasting and not (identities.outside or identities.matter or follows_mode):
            known.append(use)
        return use

    def _output(self, value: Any, results: list[Any]) -> Any:
        value = spelled(usable(value))
        if type(value) is Maybe:
            return OptionalOutput(self._output(value.tensor, results), self._output(value.present, results))
        if is_sequence(value):
            return rebuild(value, [self._output(item, results) for item in value])
        if isinstance(value, dict):
            if is_dataclass(kind := type(value)):
                self.trace.records.append([each.name for each in fields(kind)])
            return {concrete(key): self._output(self._opened(key, item), results) for key, item in value.items()}
        if is_dataclass(type(value)):
            items = [self._output(getattr(value, each.name), results) for each in fields(value)]
            return _as_named_tuple(value.__class__)(*items)
        if isinstance(value, torch.Tensor) or type(value) in (Sym, SymSeq, SymList):
            results.append(self.recorder.arg(value))
            return Hole(len(results) - 1, results[-1].kind)
        if not isinstance(value, int | float | str | None):
            raise self.recorder.stop(codes.SIGNATURE, f"the model returns a {type(value).__name__}")
        return value

    def _opened(self, key: Any, item: Any) -> Any:
        """An object that the call has made, among the results in a dict, as the tuple of its tensors."""
        is_container = is_sequence(item) or isinstance(item, dict | Symbolic) or is_dataclass(type(item))
        if is_container or not is_holder(item):
            return item
        inside = Snapshot().add(item).objects()
        if any(type(each) in (Maybe, Poison, SymList) or (is_holder(each) and each in self.world) for each in inside):
            return item
        self.recorder.note(f"the result {key!r} is the tuple of the tensors in its {type(item).__name__}")
        return held_tensors(item)

    def _start(self) -> tuple[Any, Any]:
        recorder, trace = self.recorder, self.trace
        example, values, holders = trace.example, trace.input_examples, []

        def kind_of(leaf: Any) -> Kind | None:
            return Kind.TENSOR if isinstance(leaf, torch.Tensor) else NUMBERS.get(type(leaf))

        trace.inputs = punch((example.args, example.kwargs), kind_of, values)
        for hole, value in zip(holes(trace.inputs), values, strict=True):
            value = _copied(value) if hole.kind is Kind.TENSOR else value
            depends = Depends.SIZES if hole.kind is Kind.TENSOR else Depends.SCALARS
            holders.append(recorder.parameter(Value(hole.kind, depends), value))
        for path, state in self.knowledge.states.items():
            if state.optional and path not in self.seeds:
                self.overlay[path] = _UNSET if state.empty is MISSING else state.empty
            else:
                start = self.seeds[path] if state.optional else self._real(path)
                start = start if state.kind is Kind.TENSOR else convert(start, state.kind)
                self.overlay[path] = recorder.member(path, state.kind, start)
        args, kwargs = fill(trace.inputs, concrete(holders) if recorder.policy.concrete else holders)
        # The caller would see a change to a list or dict that it passed.
        lent = Snapshot().add([arg for arg in (*args, *kwargs.values()) if type(arg) is list or is_table(arg)])
        self.fixed.update(map(id, self.world.add(lent.objects())))
        return args, kwargs

    def _end(self, results: list[Any]) -> None:
        """The last thing before the call's writes to the world are undone."""
        self.recorder.findings += self.reorderings()

    def record(self) -> None:
        recorder, trace = self.recorder, self.trace
        block = recorder.scopes[0].block
        with self.running():
            args, kwargs = self._start()
            self._hook_parameters()
            trace.outputs = self._output(self.call(trace.example.callee(self.model), args, kwargs), block.results)
            for path, held in self.overlay.items():
                value = present(usable(held))
                state = self.knowledge.states[path]
                if state.optional and isinstance(value, torch.Tensor):
                    trace.next_seeds[path] = recorder.example(value).detach()
                if path in self._touched:
                    emptied = state.optional and not isinstance(value, torch.Tensor)
                    trace.writes[path] = None if emptied else self._output(value, block.results)
                    if state.optional and path not in self.assigned:
                        trace.filled[path] = path in self.seeds
            self._end(block.results)
        for where in [where for snapshot, where in self._kept if snapshot.changes()]:
            message = "this Function's backward reads an object that the model changes after the call"
            finding = codes.SIDE_EFFECT(message, where, help="Keep the value in a tensor, and update that in place.")
            trace.function_findings.append(finding)
            recorder.findings.append(finding)
        for read in self.world.reads.values():
            if isinstance(read.owner, torch.nn.Module) and identity(read.owner) in self.paths:
                trace.reads.setdefault(self.paths[identity(read.owner)], set()).add(read.name)
        trace.ran_unseen = self.world.ran_unseen
        if self.world.ran_unseen:
            trace.training = {path: m.training for path, m in self.modules.items() if has_mode(m)}
        recorder.findings += hooks.bypasses(block) + self._unsteady()
        recorder.findings += self.read_by([use.captured for use in trace.uses.values()])
        trace.block, trace.departs = without_unread_writes(block), trace.departs or bool(self.stand_ins)
        _drop_unused_outsiders(trace)
        if self.left:
            trace.left, recorder.has_ended = Leftovers(self.left, [recorder.has_made]), True


def _drop_unused_outsiders(trace: Trace) -> None:
    """A tensor from elsewhere goes into the file, as another model's state would if this one only resets it."""
    count, used = len(trace.input_examples), set(used_in(trace.block))
    pairs = zip(trace.members, trace.block.params[count:], strict=True)
    kept = [(member, param) for member, param in pairs if type(member) is tuple or param in used]
    trace.members, trace.block.params[count:] = [member for member, _ in kept], [param for _, param in kept]


_UNSET = object()


def _is_tuple_of_tensors(value: Any) -> bool:
    return type(value) is tuple and bool(value) and all(isinstance(item, torch.Tensor) for item in value)


@functools.cache
def _as_named_tuple(kind: type) -> Any:
    """A file can't hold a class of the user's. This one has the same attributes."""
    return collections.namedtuple(kind.__name__.lstrip("_"), [each.name for each in fields(kind)], rename=True)


def _settled(args: Any) -> Any:
    """Arguments for a Function, with each optional tensor and each list of tensors fixed as in the example."""
    if type(args) in (Maybe, SymList, Text) or (type(args) is SymSeq and args.value.kind is Kind.TENSORS):
        return list(args) if type(args) is SymList else args.concrete()
    if type(args) in (list, tuple):
        return type(args)(map(_settled, args))
    return args.item() if type(args).__module__ == "numpy" and args.shape == () else usable(args)


def _widened(state: State | None, real: Any, value: Any) -> State | None:
    """The state that can hold both what an attribute has held and `value`. None if there is none."""
    if state is None:
        if isinstance(real, torch.Tensor) or number_kind(real):
            state = State(number_kind(real) or Kind.TENSOR, empty=real if number_kind(real) else None)
        elif real is None or real is MISSING:
            state = State(Kind.TENSOR, True, real)
        else:
            return None
    if isinstance(value, torch.Tensor):
        return state if state.kind is Kind.TENSOR else State(Kind.TENSOR, True, state.empty)
    kind = number_kind(value)
    if state.kind is not Kind.TENSOR:
        widens = {kind, state.kind} == {Kind.INT, Kind.FLOAT}
        return State(Kind.FLOAT, empty=state.empty) if widens else state if kind is state.kind else None
    if not (value is None or type(value) in NUMBERS):
        return None
    return State(Kind.TENSOR, True, value) if not state.optional else state if value == state.empty else None
