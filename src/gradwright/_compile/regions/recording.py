"""Records one call for a region.

A file may leave out a message or a cache. A region may leave out nothing, and its recording must have no effect of its
own. So it ends at the first thing that it can't keep, before that runs.
"""

import contextvars
import functools
import io
import logging
import os
import time
import types
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._capture.absent_gradient import answers_absent_gradient
from ..._capture.attempts import settled
from ..._capture.errors import facts_of
from ..._capture.function import Captured, FunctionRefused, capture_function
from ..._capture.function_recording import Request
from ..._capture.model_recording import ModelRecording
from ..._capture.policy import Policy
from ..._capture.python.attributes import present
from ..._capture.recorder import Refused
from ..._capture.sequences import SymSeq
from ..._capture.signature import is_ordinary, is_plain
from ..._capture.symbols import Maybe, Sym, Symbolic, number_kind, usable
from ..._capture.text import spelled
from ..._capture.traces import Example, Knowledge, Trace
from ..._capture.unseen import TooMuchReached, note_call
from ..._capture.world import Read, home_of
from ..._findings import codes
from ..._findings.errors import Unsupported, summary
from ..._findings.finding import defined_at
from ..._ir.effects import is_random
from ..._ir.facts import changes_view
from ..._ir.graph import Aten, Kind, Node, values_in
from ..._objects.functions import is_library
from ..._objects.members import Path, attribute_of, identity, modules_of
from ..._objects.state import MISSING, Slot, random_state_preserved
from ..._objects.state.slots import attributes_of, content
from ..._objects.trees import is_sequence, is_table, leaves, rebuild
from ..._torch_private.library import is_compiled_by_dynamo
from ..._torch_private.modes import pack_hook, tracing_state
from ..._torch_private.modules import BARE_ATTRIBUTES, call_route, global_hooks, is_torch_compiled, module_parts
from ..op import check_general
from .results import Rebuilt

# A recording that takes longer is given up for those of the model's parts.
MAX_SECONDS = 10.0
# Or if one call of code that runs as it is could read more objects than this.
MAX_REACHED = 3000
# How many modules outside the model a call may assign to, as a library's reset of all its neurons does.
MAX_MODULES = 32
_USING_AUTOGRAD = ("gradients", "pulled_back", "backward", "has_grad", "grad_of", "retain_grad")
# Besides Python's own containers: the C code that is known to have no effect.
_PURE_HOMES = ("torch", "numpy", "re", "_sre", "enum", "_struct", "_bisect")
_FILES = (str, os.PathLike, io.IOBase)
_LEVELS = {"warn": logging.WARNING, "exception": logging.ERROR}


def _checked_capture(request: Request) -> Captured:
    """A Function that `auto` wouldn't compile on its own isn't part of a region either."""
    captured = capture_function(request)
    try:
        check_general(captured, repeatable=True)
    except Unsupported as error:
        raise FunctionRefused(*error.findings) from None
    if answers_absent_gradient(replace(request, purpose=None), captured):
        message = "backward returns a gradient when it gets None"
        raise FunctionRefused(codes.CONSTRUCT(message, defined_at(request.function.forward)))
    return captured


class RegionRecording(ModelRecording):
    names_calls = is_shipping = False
    # A loop that stays one can become one kernel.
    max_unrolled = 2

    def __init__(self, *args: Any, deadline: float) -> None:
        super().__init__(*args)
        self.deadline, self.grad_enabled, self.recorder.stops_at_once = deadline, torch.is_grad_enabled(), True
        # The attributes of modules that were looked up before the call had assigned them.
        self.looked_up: set[Path] = set()
        # The attributes that were asked of tensors which only stand in for the caller's.
        self.tensor_attributes: set[str] = set()
        self.overwritten: list[Read] = []
        self._returned: set[int] = set()
        # The attributes that are assigned something other than a tensor or a number, and in the end their templates.
        self.loose: dict[Path, Any] = {}
        self.templates: dict[Path, Any] = {}
        self.roots.append(self.loose)
        # The attributes that were assigned as the items of a dict, and that dict.
        self.homes: dict[Path, dict[str, Any]] = {}
        # A module outside the model that the call assigns to.
        self.stranger: torch.nn.Module | None = None
        self.world.search_limit, self.recorder.before_run = MAX_REACHED, self._check_node
        self.world.logs_imports = True

    def _check_node(self, node: Node) -> None:
        name, stop = getattr(node, "name", ""), self.recorder.stop
        if name in _USING_AUTOGRAD or (self.recorder.grad_mode and not self.grad_enabled):
            raise stop(codes.CONSTRUCT, "this uses autograd itself")
        if pack_hook() is not None:
            raise stop(codes.CONSTRUCT, "this runs under hooks for saved tensors")
        if changes_view(node) and name != "detach_":
            raise stop(codes.SIDE_EFFECT, f"{name} changes a tensor's shape or memory in place")
        if is_random(node) and isinstance(node, Aten) and len(self.recorder.scopes) > 1:
            given = [self.recorder.examples.get(value) for value in values_in(node.args[:1])]
            if not all(each.is_contiguous() for each in given if isinstance(each, torch.Tensor)):
                raise stop(codes.CONSTRUCT, "this draws in a loop, for a tensor that isn't contiguous")

    def _end(self, results: list[Any]) -> None:
        super()._end(results)
        self.templates = {path: self._output(present(usable(value)), results) for path, value in self.loose.items()}

    def _start(self) -> tuple[Any, Any]:
        example = self.trace.example
        given = [leaf for leaf in leaves([example.args, example.kwargs]) if not is_plain(leaf)]
        if not all(
            is_ordinary(leaf) and (leaf.is_cpu or leaf.is_cuda) for leaf in given if isinstance(leaf, torch.Tensor)
        ):
            raise self.recorder.stop(codes.SIGNATURE, "an argument is not a plain tensor on the CPU or a CUDA device")
        self.world.add([example.function, *(leaf for leaf in given if not isinstance(leaf, torch.Tensor))])
        self.world.ask(global_hooks, global_hooks())
        return super()._start()

    def _hook_parameters(self) -> None:
        """Their hooks run as they always do."""

    def _add_hook(self, tensor: torch.Tensor, hook: Any) -> None:
        raise self.recorder.stop(codes.CONSTRUCT, "a hook is put on a tensor here")

    def hooked_module(self, module: torch.nn.Module, found: list[Any], output: Any) -> Any:
        raise self.recorder.stop(codes.CONSTRUCT, f"{type(module).__name__} has a backward hook")

    def leave_out(self, function: Any, note: str) -> None:
        logger, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        level = _LEVELS.get(name) or logging.getLevelName(name.upper())
        if not isinstance(logger, logging.Logger) or not isinstance(level, int) or logger.isEnabledFor(level):
            raise self.recorder.stop(codes.CONSTRUCT, f"{name}() would be left out")
        self.world.ask(functools.partial(logger.isEnabledFor, level), False)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if time.thread_time() > self.deadline:
            raise self.recorder.stop(codes.TOO_LARGE, f"recording it takes more than {MAX_SECONDS:.0f} seconds")
        is_module = isinstance(function, torch.nn.Module)
        if is_compiled_by_dynamo(call_route(function) if is_module else function) or (
            is_module and is_torch_compiled(function)
        ):
            raise self.recorder.stop(codes.CONSTRUCT, "this is left to torch.compile")
        if type(function) is types.FunctionType and function.__module__ == "torch.utils.checkpoint":
            raise self.recorder.stop(codes.CONSTRUCT, "a checkpoint needs eager's graph")
        return super().call(function, args, kwargs)

    def _call_tensor(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], *, method: bool) -> Any:
        """An observer resizes its buffers in every call, though that changes them in the first only."""
        is_resize = name == "resize_" and len(args) == 2 and not kwargs and isinstance(args[1], tuple)
        if is_resize and self.binary("eq", self.load_attribute(args[0], "shape"), args[1]):
            return args[0]
        return super()._call_tensor(name, args, kwargs, method=method)

    def before_unknown_call(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if function is tracing_state or (type(owner) is contextvars.ContextVar and function.__name__ == "get"):
            return
        if home_of(function).partition(".")[0] not in _PURE_HOMES:
            raise self.recorder.stop(codes.IMPURE, f"{getattr(function, '__name__', 'this')}() may have an effect")

    def natively(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.recorder.watch(False):
            try:
                note_call(self.world, function, [*args, *kwargs.values()])
            except TooMuchReached:
                name = getattr(function, "__name__", "this")
                raise self.recorder.stop(
                    codes.TOO_LARGE, f"{name}() can't be followed, and may read anything"
                ) from None
            given = [*args, *(value for key, value in kwargs.items() if key != "dtype")]
            if home_of(function).startswith("numpy") and any(issubclass(type(each), _FILES) for each in given):
                raise self.recorder.stop(codes.IMPURE, "this call of NumPy may use a file")
            if function is id and isinstance(args[0], torch.Tensor) and args[0] not in self.world:
                raise self.recorder.stop(codes.CONSTRUCT, "this asks which tensor it has")
        return super().natively(function, *args, **kwargs)

    def apply_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        output = super().apply_function(function, args, kwargs)
        if self.recorder.findings:
            raise Refused
        return output

    def load_attribute(self, owner: Any, name: str) -> Any:
        owner = present(owner)
        if isinstance(owner, torch.Tensor) and (name == "__dict__" or not hasattr(torch.Tensor, name)):
            if owner in self.world:
                self.world.read(owner, name, getattr(owner, name, MISSING))
            else:
                self.tensor_attributes.add(name)
        return super().load_attribute(owner, name)

    def read_state(self, module: torch.nn.Module, name: str) -> Any:
        if identity(module) in self.paths:
            if (path := (*self.paths[identity(module)], name)) in self.loose:
                return self.loose[path]
            self.looked_up.update([] if path in self.assigned else [path])
        return super().read_state(module, name)

    def store_item(self, owner: Any, index: Any, value: Any) -> None:
        super().store_item(owner, index, value)
        if (module := self.module_behind(owner, index)) is not None:
            self.homes[(*self.paths[identity(module)], index)] = owner

    def _call_c(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`object.__setattr__` registers nothing, not even a parameter."""
        result = super()._call_c(function, args, kwargs)
        if getattr(function, "__name__", "") == "__setattr__":
            owner, name, _ = [function.__self__, *args] if type(function) is types.MethodWrapperType else args
            if isinstance(owner, torch.nn.Module) and identity(owner) in self.paths:
                self.homes[(*self.paths[identity(owner)], str(name))] = vars(owner)
        return result

    def write_state(self, module: torch.nn.Module, name: str, value: Any) -> bool:
        if identity(module) not in self.paths:
            self.stranger = module
            raise self.recorder.stop(codes.SIDE_EFFECT, f"this assigns to a {type(module).__name__} outside the model")
        path, parts = (*self.paths[identity(module)], name), module_parts(module)
        if path not in self.loose and super().write_state(module, name, value):
            if (
                path in self.overlay
                and number_kind(value) is Kind.INT
                and number_kind(self.overlay[path]) is Kind.FLOAT
            ):
                raise self.recorder.stop(codes.SIGNATURE, f"`{name}` is an int here, and a float elsewhere")
            if not self.is_followed(module, name):
                # It was left out, since it changes nothing in this call.
                self.world.read(module, name, getattr(module, name, MISSING))
            return True
        is_member = name in parts.parameters or name in parts.children or name in BARE_ATTRIBUTES
        if is_member or value is MISSING or isinstance(value, torch.nn.Module) or self.is_followed(module, name):
            return False
        self.loose[path] = value
        return True

    def may_change(self, container: Any, what: str, key: Any = MISSING) -> bool:
        """Such a write must leave things as they were, so it counts as a read of how they were."""
        if not any(read.owner is container for read in self.overwritten if read.name in ("", key)):
            if type(key) is not str:
                self.overwritten.append(Read(container, "", content(container)))
            elif isinstance(container, dict):
                self.overwritten.append(Read(container, key, Slot(container, key).read(), is_global=True))
            else:
                self.overwritten.append(Read(container, key, getattr(container, key, MISSING)))
        return super().may_change(container, what, key)

    def _output(self, value: Any, results: list[Any]) -> Any:
        """Unlike a file, a region returns the very classes that eager does."""
        value = spelled(usable(value))
        if is_plain(value):
            return value
        is_shape = type(value) is SymSeq or (type(value) is Sym and value.value in self.recorder.int_or_float)
        if is_shape or id(value) in self._returned or id(value) in self.fixed:
            raise self.recorder.stop(codes.SIGNATURE, "this result can't be made again as eager makes it")
        if type(value) is Maybe or issubclass(type(value), torch.Tensor | Symbolic):
            return super()._output(value, results)
        if type(value) is torch.Size or (value in self.world and not isinstance(value, tuple)):
            return value
        kind: Any = type(value)
        self._returned.update([] if isinstance(value, tuple) else [id(value)])
        attributes = {name: self._output(item, results) for name, item in attributes_of(value).items()}
        if is_sequence(value):
            items: Any = [self._output(item, results) for item in (value if kind is list else tuple.__iter__(value))]
            return Rebuilt(kind, items, attributes) if attributes else rebuild(value, items)
        items = (
            {key: self._output(item, results) for key, item in content(value).items()}
            if isinstance(value, dict)
            else None
        )
        is_python = not any("__new__" in vars(cls) for cls in kind.__mro__ if not is_library(cls.__module__))
        if not (
            is_python and (isinstance(value, dict) or kind.__new__ is object.__new__ or kind is types.SimpleNamespace)
        ):
            raise self.recorder.stop(codes.SIGNATURE, f"the result has a {kind.__name__}")
        return kind(items) if is_table(value) else Rebuilt(kind, items, attributes)


@dataclass(frozen=True)
class Recorded:
    trace: Trace
    recording: RegionRecording
    knowledge: Knowledge


def new_knowledge() -> Knowledge:
    return Knowledge(_checked_capture)


def record(model: torch.nn.ModuleList, example: Example, knowledge: Knowledge) -> Recorded:
    """`model` has the modules whose state is followed, and gains others that are assigned to. Raises `Unsupported`."""
    deadline, policy = time.thread_time() + MAX_SECONDS, Policy()
    # What a Function reads may have changed since the last recording.
    knowledge.functions.clear()
    while True:
        states = dict(knowledge.states)
        recorded = _attempt(model, example, knowledge, policy, deadline)
        if (stranger := recorded.recording.stranger) is not None and len(model) < MAX_MODULES:
            model.append(stranger)
            continue
        for finding in recorded.trace.findings:
            raise Unsupported(finding)
        new = {path for path, state in knowledge.states.items() if states.get(path) != state}
        # State that is assigned before anything looks at it needn't be an input.
        seen = {*states, *recorded.recording.looked_up, *(m for m in recorded.trace.members if type(m) is tuple)}
        if not new or (new.isdisjoint(seen) and new <= recorded.recording.assigned and not recorded.trace.ran_unseen):
            break
        policy = Policy()
    for leftover in recorded.trace.left.by_slot.values():
        raise Unsupported(leftover.write.refusal())
    return recorded


def _attempt(model: Any, example: Example, knowledge: Knowledge, policy: Policy, deadline: float) -> Recorded:
    modules, made = dict(modules_of(model)), []
    held = {path: attribute_of(modules[path[:-1]], path[-1]) for path in knowledge.states}
    seeds = {path: value for path, value in held.items() if isinstance(value, torch.Tensor)}

    def run() -> None:
        trace = Trace(example)
        made.append(
            Recorded(trace, RegionRecording(model, trace, knowledge, policy, seeds, deadline=deadline), knowledge)
        )
        made[-1].recording.record()

    try:
        with random_state_preserved():
            settled(policy, run)
    except Refused:
        pass
    except Exception as error:
        if not made or not made[-1].trace.findings:
            where = facts_of(error).raised_at
            raise Unsupported(codes.CONSTRUCT(f"this can't be recorded ({summary(error)})", where)) from error
    return made[-1]
