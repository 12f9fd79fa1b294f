"""Which calls a recording holds for: by their arguments, the modules' state, and all else that it has read."""

import types
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..._capture.context import Context
from ..._capture.signature import Hole
from ..._capture.traces import Trace
from ..._capture.world import Read
from ..._ir.graph import used_in
from ..._objects.members import Path, attribute_of, identity, whole_name
from ..._torch_private.functions import base_of
from ..matcher import Matcher, Tests, is_backward
from .recording import Recorded
from .watchlist import Watchlist


def can_be_restored(tensor: torch.Tensor) -> bool:
    """Whether a write to it can be undone. A view can't leave the graph that a write has joined it to."""
    return tensor.is_leaf and (base_of(tensor) is None or not torch.is_grad_enabled())


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def call_matcher(recorded: Recorded, examples: Sequence[Any], written: Collection[int]) -> tuple[Matcher, list[int]]:
    """From a call's arguments and keywords to the values of the trace's parameters, and which of those it gives."""
    trace, recording, states = recorded.trace, recorded.recording, recorded.knowledge.states
    tests, count, used = Tests(examples, (), ()), len(trace.input_examples), set(used_in(trace.block))
    add, constant = tests.tests.append, tests.constant

    def state(path: Path) -> str:
        getter = "getattr" if whole_name(path[-1]) == path[-1] else constant(attribute_of)
        return f"{getter}({constant(recording.modules[path[:-1]])}, {constant(path[-1])}, MISSING)"

    for question in (torch.get_default_dtype, torch.is_grad_enabled):
        add(f"{constant(question)}() is {constant(question())}")
    tests.arguments(trace.inputs)
    for path, is_filled in trace.filled.items():
        if is_filled:
            add(f"isinstance({state(path)}, {constant(torch.Tensor)})")
        else:
            tests.fits(state(path), states[path].empty)
    # The recording had copies of these, with no attributes and not of the class `Parameter`.
    copied = set(range(count))
    for index, (member, param) in enumerate(zip(trace.members, trace.block.params[count:], strict=True), count):
        if type(member) is tuple and member in states:
            source = state(member)
            copied.add(index)
        else:
            source = constant(examples[index])
        if param in used or (type(member) is tuple and member in recording.looked_up and recording.tensor_attributes):
            tests.fits(source, Hole(index, param.kind))
        elif index in copied and member in recording.looked_up:
            add(f"type({source}) is {constant(type(examples[index]))}")
    asked = {*recording.tensor_attributes, *(name for use in trace.uses.values() for name in use.captured.absent)}
    for index, name in tests.holes.items():
        if not isinstance(examples[index], torch.Tensor):
            continue
        add(f"{name}.requires_grad is {examples[index].requires_grad}")
        if index in written:
            add(f"{constant(can_be_restored)}({name})")
        # The layout decides which random number goes where, and whether `view` raises.
        if examples[index].dim() > 1:
            add(f"{name}.is_contiguous() is {examples[index].is_contiguous()}")
        if examples[index].dim() > 3 or not examples[index].is_contiguous():
            strides, order = constant(examples[index].stride()), constant(memory_order(examples[index]))
            add(f"({name}.stride() == {strides} or {constant(memory_order)}({name}) == {order})")
        for attribute in asked if index in copied else ():
            add(f"not vars({name})" if attribute == "__dict__" else f"not hasattr({name}, {constant(attribute)})")
        if index in copied and recording.recorder.has_read_identity:
            add(f"type({name}) is {constant(torch.Tensor)}")
    return tests.build(tests.holes.get(index, "None") for index in range(len(examples))), list(tests.holes)


def _of_users(reads: Sequence[Read]) -> list[Read]:
    return [read for read in reads if read.owner is not Context]


def watchlist_of(recorded: Recorded) -> Watchlist:
    recording, trace = recorded.recording, recorded.trace
    captures = list(dict.fromkeys(use.captured for use in trace.uses.values()))
    written = {(id(read.owner), read.name) for read in recording.overwritten}

    def is_state(table: Any, key: Any) -> bool:
        module = recording.module_behind(table, key)
        if module is None:
            return False
        path = (*recording.paths[identity(module)], key)
        return recording.is_followed(module, key) or (path in recording.loose and path not in recording.looked_up)

    def is_watched(read: Read) -> bool:
        """Not so what the call had assigned itself. How that was before the call is among `overwritten`."""
        owner = read.owner
        if (
            isinstance(owner, torch.nn.Module)
            and id(vars(owner)) in recording.paths
            and recording.is_followed(owner, read.name)
        ):
            return False
        homes = [owner, getattr(owner, "__dict__", None)] if type(owner) is not types.CellType else [owner]
        return not any((id(home), read.name) in written for home in homes)

    reads = [*filter(is_watched, recording.world.reads.values()), *recording.overwritten]
    return Watchlist([*reads, *(read for captured in captures for read in _of_users(captured.reads))], is_state)


def late_watchlist_of(trace: Trace) -> Watchlist:
    """Generated code has each backward, and the values that it reads, as they were at forward."""
    reads = []
    for captured in dict.fromkeys(use.captured for use in trace.uses.values()):
        reads += [*_of_users(captured.late_reads), *filter(is_backward, captured.reads)]
        kept = {
            position: captured.template[position]
            for position in captured.kept_arguments
            if position < len(captured.template)
        }
        reads += [Read(kept, position, value, is_global=True) for position, value in kept.items()]  # type: ignore[arg-type]
    return Watchlist(reads)
