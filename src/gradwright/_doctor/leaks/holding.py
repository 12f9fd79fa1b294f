"""The finding for graphs that stay alive: their holder, or the cycle by which they hold themselves."""

import gc
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..._findings.finding import Finding, defined_at
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from .. import codes
from ..diagnoses import detaching
from ..evidence import holders, source
from ..evidence.graph import Graph, children
from ..evidence.holders import Holder
from ..evidence.sites import Stack, place, places
from ..probes.stamps import made_at, stamp_of, step_of
from ..run import Backward, Run


def old_steps(run: Run, nodes: Iterable[Node]) -> set[int]:
    """Leaves out the graphs from an earlier watch, as in a notebook."""
    generations = (stamp.generation for stamp in map(stamp_of, nodes) if stamp is not None)
    return {g.step for g in generations if g.owner is run.stamps and g.step < run.step}


def _has_saved(node: Node) -> bool:
    first = [n for n in Graph([node], 200).operations if any(map(private.is_leaf_node, children(n)))]
    saved = [bool(private.saved_by(n)) for n in first if n.name().startswith(("Addmm", "Convolution"))]
    return bool(saved) and all(saved)


def finding_for(run: Run, holder: Holder, node: Node, what: str, backward: Backward | None = None) -> Finding:
    made = made_at(node)
    store = source.store_of(holder, run.user.files, made)
    cause = store.statement.at() if store else place(made)
    advice = "Keep the value without its graph: .detach(), or .item() for a number."
    if _has_saved(node) and not run.retaining:
        advice += " If no backward is to run through it, torch.no_grad() would save the memory too."
    fresh = {made_at(n) for n in backward.graph.operations if step_of(n) == run.step} if backward else set()
    record = backward.record if backward else None
    # State that this backward runs through, under retain_graph.
    graph = backward.graph if backward else Graph([])
    is_carried = node in graph.children and bool(old_steps(run, graph.under([node])))
    reset = detaching.own_reset(run, record, holder) if record is not None and is_carried else None
    computed = place(made, "it is computed here") if store and made and not store.statement.covers(made[0]) else None
    return codes.HELD_GRAPHS(
        f"`{store.name if store else holder.base}` {what}",
        cause,
        related=places(cause, computed),
        help=reset or detaching.advice(run, advice, record, store, holder, made, fresh, is_carried=is_carried),
    )


def _under(run: Run, value: Any) -> list[tuple[Holder, Any]]:
    return holders.search(run.user, [(Holder("", "", None, ""), value)], most=16)


def cycle(run: Run, growth: str, busiest: Stack) -> Finding:
    objects = gc.get_objects()
    for ctx in (item for item in objects if issubclass(type(item), BackwardCFunction)):
        if not old_steps(run, [ctx]):
            continue
        start = Holder("ctx", "ctx", None, made_at(ctx)[0].code.co_filename)
        for holder, node in holders.graphs(holders.search(run.user, [(start, ctx)])):
            if ctx in Graph([node]).children:
                name = private.function_class(ctx).__name__
                finding = finding_for(run, holder, node, "")
                message = f"{holder.path} of {name} has a graph that leads back to ctx, so no step is freed: {growth}"
                return codes.GRAPH_CYCLE(message, finding.cause, related=finding.related, help=finding.help)
    creating = next((p for p in reversed(run.passes) if p.accumulates and p.creates_graph), None)
    if creating is not None:
        return codes.GRAPH_CYCLE(
            f"backward(create_graph=True) gives each leaf a .grad whose graph holds that leaf: {growth} step",
            creating.at(),
            help="Use torch.autograd.grad(loss, inputs, create_graph=True), or set each .grad to None after use.",
        )
    held = [(t, n) for t in objects if type(t) is torch.Tensor and t.requires_grad and (n := private.node_of(t))]
    held = [(tensor, node) for tensor, node in held if old_steps(run, [node])]
    closures = (f for f in objects if type(f) is types.FunctionType and f.__code__.co_filename in run.user.files)
    old = {id(tensor) for tensor, _ in held}
    hook = next((f for f in closures if any(id(value) in old for _, value in _under(run, f))), None)
    if hook is not None:
        return codes.GRAPH_CYCLE(
            f"this hook holds a tensor of the graph that it is on, so no step is freed: {growth}",
            defined_at(hook),
            help="Let the hook use a detached copy, or remove it after backward with the handle that it returns.",
        )
    return codes.HELD_GRAPHS(
        f"the graph of every step stays alive, held by nothing that the script's variables lead to: {growth}",
        place(made_at(held[-1][1]) if held else busiest),
        help="Look for a library that is given this result, such as a logger or a cache, and give it .detach().",
    )
