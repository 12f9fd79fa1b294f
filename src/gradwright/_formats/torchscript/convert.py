"""The two ways from a captured model to a script module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._backends.choice import Lowered
from ..._capture.function import Captured
from ..._capture.model import CapturedModel
from ..._ir.errors import Anchor
from ..._ir.graph import guards, walk
from ..._ir.text import program_text
from ..._objects.members import modules_of, places_of
from ..._torch_private.graphs import fence_operators, follow_operator, load_with_graphs
from . import helpers
from .arithmetic import make_exact
from .files import quietly, save
from .functions import define_function
from .reset import define_reset
from .scripted import define_apply, script_model
from .source import Inexpressible, Namespace
from .traced import trace_model


@dataclass
class Converted:
    """A script module, and what it assumes."""

    module: Any
    # "scripted" or "traced".
    method: str
    assumptions: list[str] = field(default_factory=list)
    # What the call sites add to each Function's own assumptions.
    argument_assumptions: dict[Any, list[str]] = field(default_factory=dict)


def _callees(lowered: Mapping[Captured, Lowered], space: Namespace) -> dict[Captured, str]:
    by_text: dict[str, str] = {}
    callees = {}
    for captured, low in lowered.items():
        # Native operators also differ in the dtypes that their loops are made for.
        text = repr([(program_text(program), getattr(part, "operator", "")) for program, part in low.parts])
        if text not in by_text:
            by_text[text] = define_function(low, space)
        callees[captured] = by_text[text]
    return callees


def _finished(module: Any, *, from_users_source: bool = False) -> torch.jit.ScriptModule:
    """A copy of `module` that TorchScript's optimiser can't make differ from eager.

    The copy has graphs of its own to change. Saving it also fails on any Function that is still Python.
    """
    with quietly():
        copy, graphs = load_with_graphs(save(module))
    for name, graph in graphs.items():
        if from_users_source and any(graph.findAllNodes(f"aten::{kind}Implicit") for kind in ("Float", "Int")):
            raise Inexpressible("TorchScript would turn a tensor into a number")
        if not name.startswith(f"{helpers.__name__}."):
            with quietly():
                make_exact(graph)
        # From its second run, a group of operators gets TorchScript's own derivatives, which differ from autograd's at
        # ties, at kinks and on infinities.
        fence_operators(graph)
        # Freezing removes `detach`, which would change the model's gradients. `data` stays, but alone it would let
        # forward mode's tangents through.
        follow_operator(graph, "aten::detach", "prim::data")
    return copy


def _check_unshared(model: Any, captured: CapturedModel) -> None:
    """TorchScript makes two modules of one that is registered twice. Only their tensors stay shared."""
    changing = {path[:-1] for path in captured.states} | {path for trace in captured.traces for path in trace.training}
    places = places_of(model)
    if any(len(places[path]) > 1 for path in changing):
        raise Inexpressible("a module with state or modes is registered twice")


def _check_nothing_lost(captured: CapturedModel) -> None:
    """TorchScript's compiler removes what no mode of a method reads, and folds constants in its own arithmetic."""
    lost: dict[str, set[tuple[str, int]]] = {}
    for trace in captured.traces:
        lines = {(node.location.file, node.location.line) for node in walk(trace.block) if isinstance(node, Anchor)}
        lost[trace.example.method] = lost.get(trace.example.method, lines) & lines
    # A trace with findings has gaps, so it doesn't show what is read.
    if any(lost.values()) and not captured.findings:
        raise Inexpressible("TorchScript would drop an operation that may raise, or compute a constant in its own way")


def _own_state_dicts(model: Any) -> list[str]:
    stock = torch.nn.Module.state_dict
    names = dict.fromkeys(type(m).__name__ for _, m in modules_of(model) if type(m).state_dict is not stock)
    return [f"state_dict() lists every parameter and buffer, unlike that of {', '.join(names)}"] if names else []


def scripted(model: Any, captured: CapturedModel, lowered: Mapping[Captured, Lowered]) -> Converted:
    _check_unshared(model, captured)
    _check_nothing_lost(captured)
    space = Namespace()
    callees, applies, assumptions = _callees(lowered, space), {}, {}
    for function in dict.fromkeys(use.captured.function for use in captured.uses):
        uses = [use for use in captured.uses if use.captured.function is function]
        applies[function], assumptions[function] = define_apply(uses, callees, space)
    with quietly():
        reset = define_reset(model, captured, space)
        module = script_model(model, applies, reset)
    notes = reset.notes + _own_state_dicts(model)
    return Converted(_finished(module, from_users_source=True), "scripted", notes, assumptions)


def traced(
    model: Any, captured: CapturedModel, lowered: Mapping[Captured, Lowered], *, fuses: bool = False
) -> Converted:
    if captured.unreached:
        raise Inexpressible(f"no example fits the exported method {captured.unreached[0]}")
    space = Namespace()
    callees = _callees(lowered, space)
    with quietly():
        reset = define_reset(model, captured, space)
        module, assumptions = trace_model(model, captured, callees, reset, space, fuses=fuses)
    assumptions += [guard.message for trace in captured.traces for guard in guards(trace.block)]
    assumptions += [note for trace in captured.traces for note in trace.notes]
    if isinstance(model, torch.nn.Module):
        assumptions.append("attributes that aren't tensors, and that the model doesn't assign, keep their values")
    assumptions += reset.notes + _own_state_dicts(model)
    return Converted(_finished(module), "traced", list(dict.fromkeys(assumptions)))


def fused(model: Any, captured: CapturedModel, lowered: Mapping[Captured, Lowered]) -> Converted:
    """As `traced`, with the code around the Functions in native kernels too."""
    return traced(model, captured, lowered, fuses=True)


def function(lowered: Lowered) -> tuple[Any, str]:
    """One Function on its own, and its source."""
    space = Namespace()
    with quietly():
        return _finished(torch.jit.script(space.names[define_function(lowered, space)])), "\n\n".join(space.sources)
