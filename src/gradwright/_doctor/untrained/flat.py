"""In a deep backward: the nodes that are given a gradient and pass none on."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._findings.finding import Finding, defined_at
from ..._objects.functions import backward_of
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from .. import codes
from ..evidence import rewrite, source, values
from ..evidence.graph import leaves, operation, reach
from ..evidence.sites import places
from ..probes.stamps import made_at, where
from ..run import Backward, Run
from ..wording import with_code

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floor_divide"}
_SATURATING = {"clamp", "clamp_min", "clamp_max", "hardtanh", "relu", "threshold", "sigmoid", "tanh", "abs", "softmax"}


def _is_zero(gradient: torch.Tensor | None) -> bool:
    return gradient is None or (values.is_float(gradient) and not gradient.detach().any())


class FlatNodes:
    def __init__(self, run: Run, backward: Backward, is_needed: bool) -> None:
        """Once every parameter has had a gradient, nobody asks, and the nodes get no hooks."""
        self._run, self._graph = run, backward.graph
        # For each such node, the nodes that got nothing from it.
        self._starved: dict[Node, list[Node]] = {}
        for node in self._graph.operations if is_needed else ():
            function = private.function_class(node)
            if (function and not function.__module__.startswith("torch.")) or operation(node) in _STEPS | _SATURATING:
                backward.handles.append(node.register_hook(functools.partial(self._ran, node)))

    def _ran(self, node: Node, results: Sequence[Any], incoming: Sequence[Any]) -> None:
        with self._run.guarded():
            edges = zip(results, node.next_functions, strict=False)
            starved = [child for result, (child, _) in edges if child is not None and _is_zero(result)]
            if starved and not all(map(_is_zero, incoming)):
                self._starved[node] = starved

    @functools.cached_property
    def _fed(self) -> dict[Node, None]:
        graph = self._graph
        return reach(graph.roots, lambda n: [c for c in graph.children[n] if c not in self._starved.get(n, ())])

    def blocking(self, leaf: torch.Tensor) -> Node | None:
        """The flat node behind which `leaf` lies, if there is no way round."""
        if not self._starved or any(other is leaf for other in leaves(self._fed)):
            return None
        behind = (
            (node, leaves(self._graph.under(starved))) for node, starved in self._starved.items() if node in self._fed
        )
        return next((node for node, found in behind if any(other is leaf for other in found)), None)


def finding(node: Node, subject: str, parameter: torch.Tensor) -> Finding:
    name, function = operation(node), private.function_class(node)
    if function is not None:
        return codes.CUT(
            f"{subject}: {name}.backward returns None or zeros for that input",
            defined_at(backward_of(function)),
            related=places(None, where(node, "called here")),
            help="Return a gradient for it, in the position that it has among the arguments of forward.",
        )
    if name in _STEPS:
        site = next(iter(made_at(node)), None)
        advice = "Pass the gradient straight through it."
        edit = rewrite.straight_through(site, name)
        return codes.CUT(
            f"{subject}: the gradient of {name} is zero everywhere", where(node), help=with_code(advice, edit)
        )
    return codes.CUT(
        f"{subject}: every value is in the flat part of {name}, where its gradient is zero",
        where(node),
        help="A softmax over one element is always 1: check its dim."
        if name == "softmax"
        else "Start the parameter inside the range, or use a smooth function such as softplus.",
        # The bound of a hinge that is met.
        severity="note" if name == "relu" and parameter.numel() == 1 else "",
    )


def all_zeros(run: Run, weight: torch.Tensor, subject: str) -> Finding | None:
    """One such layer trains. Of two in a row, each gives the other a gradient of zero."""
    zeroed = [p for o in run.training.optimisers for p in o.parameters if p.dim() > 1 and values.is_float(p)]
    if sum(not p.detach().any() for p in zeroed) < 2:
        return None
    made = source.find(run.user.files, lambda statement: statement.calls("zeros_", "zero_", "constant_", "zeros"))
    writes = run.writes.into(weight)
    return codes.CUT(
        f"{subject}: layers that all start at zero give each other a gradient of zero",
        writes[0].site.at() if writes else made and made.at(),
        help="Start the weights at small random values.",
    )
