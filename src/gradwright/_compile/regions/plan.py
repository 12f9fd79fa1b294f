"""A plan: one recording of a region, ready to serve the calls that are like its example."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._backends.native.libraries import build, loading
from ..._backends.native.libraries.library import Runtime
from ..._capture.signature import Hole
from ..._capture.traces import Trace
from ..._findings import codes
from ..._findings.errors import Unsupported
from ..._ir.effects import draws
from ..._ir.facts import asks_shape_or_type, name_of
from ..._ir.fuse.fuse import fuse
from ..._ir.fuse.memory import Memory
from ..._ir.graph import NUMBERS, Aten, Block, Kind, Value, values_in, walk
from ..._ir.interpret import GuardFailed
from ..._ir.passes.aliases import overwritten_by
from ..._ir.units import Fused
from ..._objects.members import attribute_of, item_name
from ..._objects.state import MISSING, TensorBackup
from ..._objects.trees import leaves
from ..._torch_private.operators import direct_call
from .budget import Budget
from .code import code_for, libraries_of
from .late import LateCheck, UnchangedCheck
from .matching import call_matcher, can_be_restored, late_watchlist_of, watchlist_of
from .recording import Recorded
from .results import maker

# A region with more kinds of unit would take too long to build.
MAX_LIBRARIES = 48
# An input that the region overwrites is copied first, so that eager can take over from a call that fails half-way.
MAX_BACKUP = 1 << 20


class NothingToFuse(Unsupported):
    pass


def _refusal(message: str, where: Any = None) -> Unsupported:
    return Unsupported(codes.CONSTRUCT(message, where))


def _device_of(examples: Sequence[Any], with_cuda: bool) -> torch.device:
    gpus = {example.device for example in examples if isinstance(example, torch.Tensor) and not example.is_cpu}
    if gpus and not with_cuda:
        raise _refusal("its tensors aren't all on the CPU")
    if len(gpus) > 1 or any(gpu.type != "cuda" for gpu in gpus):
        raise _refusal("its tensors aren't all on the CPU and one NVIDIA GPU")
    return gpus.pop() if gpus else torch.device("cpu")


def _check_constants(block: Block, device: torch.device) -> None:
    allowed = (device, torch.device(device.type), torch.device("cpu"))
    for node in walk(block):
        constants = [arg for arg in leaves(list(node.args)) if isinstance(arg, torch.Generator | torch.device)]
        if isinstance(node, Aten) and any(arg not in allowed for arg in constants):
            raise _refusal("this uses another device, or a generator of its own", node.location)


def _is_only_reset(param: Value, block: Block, memory: Memory) -> bool:
    """Whether the block just clears `param` before it reads it. Eager can do that again, so it needs no undoing."""
    nodes = [node for node in walk(block) if memory.aliases.overlap(param, list(values_in(node.args)))]
    writes = [node for node in nodes if memory.aliases.overlap(param, overwritten_by(node))]
    before = nodes[: nodes.index(writes[-1])]
    is_cleared = all(name_of(node) in ("zero", "detach") and node.args[0] is param for node in writes)
    is_cleared &= all(node in block.nodes for node in writes)
    return is_cleared and all(node in writes or asks_shape_or_type(node) for node in before)


class Plan:
    def __init__(
        self, recorded: Recorded, budget: Budget, on_late_change: Callable[[], None], *, with_cuda: bool = False
    ) -> None:
        """Raises `Unsupported`."""
        trace, recording = recorded.trace, recorded.recording
        self.grad_enabled = torch.is_grad_enabled()
        self.served = self.failures = 0
        modules, states = recording.modules, recorded.knowledge.states
        self.places = {path: (modules[path[:-1]], path[-1]) for path in (*states, *recording.loose)}
        members = [m if type(m) is not tuple else attribute_of(modules[m[:-1]], m[-1], MISSING) for m in trace.members]
        self.examples: list[Any] = [*trace.input_examples, *members]
        self.device = _device_of(self.examples, with_cuda)
        _check_constants(trace.block, self.device)
        self._check_examples(trace)
        self.match, taken = call_matcher(recorded, self.examples, self.undone)
        self._tensors = [index for index in taken if isinstance(self.examples[index], torch.Tensor)]
        self.watchlist = watchlist_of(recorded)
        if not self.watchlist.holds():
            raise _refusal("something that it reads is new each time")
        fusion = fuse(trace.block, self.examples, device=self.device, grad_enabled=self.grad_enabled)
        libraries = libraries_of(fusion.block)
        if not libraries:
            raise NothingToFuse(codes.CONSTRUCT("it has nothing to fuse"))
        if len(set(libraries.values())) > MAX_LIBRARIES:
            raise _refusal(f"it has more than {MAX_LIBRARIES} kinds of unit")
        # The runtime is built once for all models.
        with budget.charged(-1):
            build.runtime_binary(Runtime.current())
        self.code = code_for(fusion.block, libraries, self.grad_enabled, self.undone, self.device.type == "cuda")
        self.reasons, self._copied = fusion.reasons, fusion.copied if self.grad_enabled else []
        self.operators = len([node for node in walk(fusion.block) if isinstance(node, Aten)])
        self.units = [node.unit for node in walk(fusion.block) if isinstance(node, Fused)]
        names = {loading.load(library).name().rpartition("::")[2] for library in libraries.values()}
        self._counters = [direct_call(getattr(torch.ops.gradwright, f"{name}_replays").default) for name in names]
        self._generators = _generators(self.device) if draws(trace.block) else []
        self.functions = list(dict.fromkeys(use.captured.function for use in trace.uses.values()))
        has_backward = self.functions and self.grad_enabled
        self._late = LateCheck(late_watchlist_of(trace), self.functions, on_late_change) if has_backward else None
        self.result, self.writes = _maker(trace.outputs, recorded), _writes(recorded)

    def _check_examples(self, trace: Trace) -> None:
        memory, pairs = Memory(trace.block), list(zip(trace.block.params, self.examples, strict=True))
        self.written = [index for index, (param, _) in enumerate(pairs) if param in memory.written_inputs]
        self.undone = [index for index in self.written if not _is_only_reset(pairs[index][0], trace.block, memory)]
        for index, (param, example) in enumerate(pairs):
            kind = Kind.TENSOR if isinstance(example, torch.Tensor) else NUMBERS.get(type(example))
            if kind is not param.kind:
                raise _refusal(f"`{param.name}` changes its type")
            if index in self.undone and (not can_be_restored(example) or example.numel() > MAX_BACKUP):
                raise _refusal(
                    f"it overwrites `{param.name or 'an argument'}`, which is large, a view or has a history"
                )

    def replays(self) -> int:
        """How many backward passes of its units have had to run the original operators again, in this process."""
        return sum(counter() for counter in self._counters)

    def is_aliased(self, values: Sequence[Any]) -> bool:
        return bool(self.written) and _shares_memory(values, self._tensors, self.written)

    def run(self, values: Sequence[Any]) -> Sequence[Any]:
        """The results of the trace. After an exception, all is as it was."""
        if self.is_aliased(values):
            raise GuardFailed("a tensor that is overwritten has no other name")
        backups: dict[int, TensorBackup] = {}
        random_states = [(each, each.get_state()) for each in self._generators] if self._generators else ()
        try:
            return self.code.run(backups, *values)
        except BaseException as error:
            torch.set_grad_enabled(self.grad_enabled)
            if isinstance(error, Exception):
                for backup in backups.values():
                    backup.restore()
                for generator, state in random_states:
                    generator.set_state(state)
            raise

    def finish(self, results: Sequence[Any], values: Sequence[Any]) -> Any:
        """Leaves the modules as eager does, and returns the call's result."""
        for write in self.writes:
            write(results)
        checks: list[Any] = [self._late] if self._late else []
        checks += [UnchangedCheck([values[index] for index in self._copied])] if self._copied else []
        if checks:
            nodes = {result.grad_fn for result in results if type(result) is torch.Tensor}
            nodes.difference_update(values[index].grad_fn for index in self._tensors)
            nodes.update(values[index].grad_fn for index in self.undone)
            for node in filter(None, nodes):
                for check in checks:
                    node.register_hook(check)
        return self.result(results)


def _shares_memory(values: Sequence[Any], tensors: Sequence[int], written: Sequence[int]) -> bool:
    """Whether one of the `written` tensors overlaps another. Those from NumPy may, in storages of their own."""
    storages = [(values[index].untyped_storage(), index in written) for index in tensors]
    end = written_end = 0
    for start, size, is_written in sorted((each.data_ptr(), each.nbytes(), flag) for each, flag in storages):
        if start < (end if is_written else written_end):
            return True
        end, written_end = max(end, start + size), start + size if is_written else written_end
    return False


def _maker(template: Any, recorded: Recorded) -> Callable[[Sequence[Any]], Any]:
    return maker(template, lambda value: not isinstance(value, tuple) and value in recorded.recording.world)


def _generators(device: torch.device) -> list[torch.Generator]:
    """A plain "cuda" may be another GPU than `device`."""
    return [torch.default_generator, *(torch.cuda.default_generators if device.type == "cuda" else ())]


def _assign(
    module: torch.nn.Module, name: str, home: Any, make: Callable[[Sequence[Any]], Any], results: Sequence[Any]
) -> None:
    """Past any `__setattr__` of the user's, since the recording has gone through that."""
    if (value := make(results)) is not MISSING:
        torch.nn.Module.__setattr__(module, name, value) if home is None else home.__setitem__(name, value)
    elif home is not None:
        home.pop(name, None)
    elif hasattr(module, name):
        torch.nn.Module.__delattr__(module, name)


def _writes(recorded: Recorded) -> list[Callable[[Sequence[Any]], None]]:
    writes, knowledge = recorded.trace.writes, recorded.knowledge
    templates = {path: knowledge.states[path].empty if held is None else held for path, held in writes.items()}
    for path, count in knowledge.tuples.items():
        items = [templates.pop((*path[:-1], item_name(path[-1], index)), NotImplemented) for index in range(count)]
        if any(item is not NotImplemented for item in items):
            if NotImplemented in items:
                raise _refusal(f"it keeps a part of the tuple `{path[-1]}`")
            templates[path] = tuple(items) if type(items[0]) is Hole else items[0]
    modules, homes = recorded.recording.modules, recorded.recording.homes
    return [
        functools.partial(_assign, modules[path[:-1]], path[-1], homes.get(path), _maker(template, recorded))
        for path, template in (templates | recorded.recording.templates).items()
    ]
