"""Records through a function of a C++ extension that only calls ATen.

It is run on tensors without data, so code that reads or writes memory itself fails there, and is refused.
"""

import faulthandler
import math
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg

from ..._objects.trees import leaves, tree_map
from ..._torch_private.operators import Overload
from ..._torch_private.symbolic_trace import SymbolicTrace, tracer
from ..symbols import concrete
from ..tensors import binding
from .attributes import Attributes

_MAX_SECONDS = 20


def _survives(work: Callable[[], Any]) -> bool:
    """Tries `work` in a copy of this process, because a kernel may follow the null pointer of a tensor without data."""
    with warnings.catch_warnings():
        # That is about the locks of other threads, and the alarm ends a copy that waits for one.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MAX_SECONDS)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _is_plain(node: Any) -> bool:
    if node.op == "output":
        # A number that doesn't come from the graph may be an address.
        return all(isinstance(result, torch.fx.Node | None) for result in node.args[0])
    if node.op != "call_function":
        return bool(node.op != "get_attr")
    return bool(
        node.target.namespace == "aten" if isinstance(node.target, Overload) else node.target.__module__ == "_operator"
    )


@dataclass(frozen=True)
class _Contiguous:
    """Answers the questions of a trace's condition."""

    sizes: tuple[Any, ...]

    def size(self) -> tuple[Any, ...]:
        return self.sizes

    def stride(self) -> list[Any]:
        return [math.prod(self.sizes[dim + 1 :]) for dim in range(len(self.sizes))]

    def storage_offset(self) -> int:
        return 0


def _replay(machine: Attributes, trace: SymbolicTrace, tensors: Sequence[torch.Tensor]) -> Any:
    recorder, given = machine.recorder, []
    for index, tensor in enumerate(tensors):
        recorder.fact("dtype", tensor).concrete()
        machine.pin_devices([machine.load_attribute(tensor, "device")])
        if index in trace.overwritten:
            recorder.guard(
                machine.tensor_method("is_contiguous", tensor), "an extension overwrites a contiguous tensor"
            )
        given.append(tensor if index in trace.overwritten else machine.tensor_method("contiguous", tensor))
    # Each comparison of a size becomes a guard. The text is PyTorch's, and has nothing of the user's in it.
    shapes = {
        f"t{index}": _Contiguous(tuple(machine.load_attribute(each, "shape"))) for index, each in enumerate(given)
    }
    if not eval(trace.condition, {"L": shapes, "math": math}):
        return NotImplemented
    values: dict[Any, Any] = dict(zip(trace.graph.nodes, given, strict=False))
    for node in list(trace.graph.nodes)[len(given) :]:
        args, kwargs = map_arg(node.args, values.__getitem__), dict(map_arg(node.kwargs, values.__getitem__))
        if node.op == "output":
            return trace.graph.process_outputs(args[0])
        args = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        if not isinstance(node.target, Overload):
            values[node] = node.target(*args)
        elif (name := node.target.__name__.partition(".")[0]) in ("sym_size", "sym_numel"):
            values[node] = machine.tensor_method(name.removeprefix("sym_"), *args)
        elif (results := binding.try_call(recorder, [node.target], args, kwargs)) is not None:
            values[node] = results[0]
        else:
            break
    return NotImplemented


def through_extension(machine: Attributes, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of the call. `NotImplemented` if it can't be recorded."""
    recorder, call = machine.recorder, concrete([list(args), kwargs])
    tensors = [leaf for leaf in leaves(call) if isinstance(leaf, torch.Tensor)]

    def run(*stand_ins: torch.Tensor) -> Any:
        pending = iter(stand_ins)
        given, named = tree_map(lambda leaf: next(pending) if isinstance(leaf, torch.Tensor) else leaf, call)
        return function(*given, **named)

    examples = recorder.example(tensors)
    with recorder.watch(False):
        traced = tracer()
        if not (hasattr(os, "fork") and _survives(lambda: traced(run, examples))):
            return NotImplemented
        trace = traced(run, examples)
    # As a C++ Function does, whose backward we can't see.
    hides_gradient = trace.switches_gradients_off and recorder.grad_mode is not False
    return (
        _replay(machine, trace, tensors)
        if all(map(_is_plain, trace.graph.nodes)) and not hides_gradient
        else NotImplemented
    )
