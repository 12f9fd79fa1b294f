"""Finds the node whose backward turned a finite gradient into one that isn't."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._findings.finding import defined_at
from ..._objects.functions import backward_of
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..._torch_private.training import is_compiled
from ..evidence import values
from ..evidence.graph import Graph, leaves, operation, reach
from ..probes.stamps import made_at
from ..run import Backward, Run
from .data import data_origin
from .origin import HAZARDS, Origin, operand_values
from .post_mortem import origin_in, saved_operands
from .trails import Trails

# Safe in backward unless forward has already shown the trouble.
_SAFE = {"softmax", "log_softmax", "safe_softmax", "var"}


def is_hazard(node: Node) -> bool:
    name = operation(node)
    if private.function_class(node) is not None:
        return True
    if name == "pow" and isinstance(exponent := private.saved_setting(node, "exponent"), int | float):
        return exponent < 1
    if name == "div":
        return node.next_functions[-1][0] is not None and len(node.next_functions) > 1
    return name in HAZARDS and name not in _SAFE


class Births:
    """The hooks of one backward pass."""

    def __init__(self, run: Run, trails: Trails, backward: Backward, nodes: Iterable[Node]) -> None:
        self._run, self._trails, self._backward = run, trails, backward
        # For each hooked node that ran: the nodes to which it gave a gradient that isn't finite.
        self._spoils: dict[Node, list[Node]] = {}
        self._born: list[tuple[Node, Origin]] = []
        self._first_spoiled: Node | None = None
        for node in nodes:
            backward.handles.append(node.register_hook(functools.partial(self._ran, node)))

    def _ran(self, node: Node, results: Sequence[Any], incoming: Sequence[Any]) -> None:
        with self._run.guarded():
            self._run.schedule.spend(40 + sum(result.numel() for result in results if result is not None) / 5000)
            edges = zip(results, node.next_functions, strict=False)
            bad = [
                (part, child)
                for r, (child, _) in edges
                if child is not None and (part := values.dense_part(r)) is not None and not values.is_finite(part)
            ]
            self._spoils[node] = [child for _, child in bad]
            if bad and all(values.is_finite(values.dense_part(grad)) for grad in incoming):
                self._born.append((node, self._origin(node, bad[0][0], incoming)))
            elif bad and self._first_spoiled is None:
                self._first_spoiled = node

    def _origin(self, node: Node, gradient: torch.Tensor, incoming: Sequence[Any]) -> Origin:
        run, name, stack, function = self._run, operation(node), made_at(node), private.function_class(node)
        for saved in private.saved_by(node):
            if values.is_readable(saved.tensor) and not values.is_finite(saved.tensor) and not is_compiled(node):
                known = self._trails.known(saved.tensor)
                if known is not None and known.reason != "unknown":
                    return known
                if saved.name != "result" and not saved.tensor.requires_grad and function is None:
                    return data_origin(run, saved.tensor, stack, certain=False)
                # Forward has overflowed, and a later operation such as 1 / x has hidden that.
                earlier = origin_in(run, self._trails, Graph([node]), saved.tensor) if function is None else None
                if earlier is not None and earlier.root.reason == "overflow":
                    return earlier
        text, numbers = operand_values(name, saved_operands(node), gradient)
        peak = max((values.largest(grad) for grad in incoming if grad is not None), default=0.0)
        what, dtype = values.worst(gradient), str(gradient.dtype).removeprefix("torch.")
        at_pole = name in HAZARDS and not name.startswith("exp") and (len(numbers) != 1 or abs(numbers[0]) <= 1)
        large = max([peak, *map(abs, numbers)]) > torch.finfo(gradient.dtype).max ** 0.5 / 100
        exact = 0 in numbers or (name in ("acos", "asin", "atanh") and at_pole)
        domain = (at_pole and (exact or not large)) or (what == "NaN" and not large)
        origin = Origin(
            what, "domain" if domain else "overflow", name, stack, run.step, text, True, dtype=dtype, numbers=numbers
        )
        origin.scaled = run.training.scaler is not None
        if function is not None and function.__module__.startswith("torch."):
            origin.reason, origin.operands = "unknown", ""
            origin.operation = "compiled code" if "Compiled" in name else name
        elif function is not None:
            origin.function, origin.operands = defined_at(backward_of(function)), ""
        return origin

    def origin(self, graph: Graph, spoiled: Sequence[torch.Tensor] | None) -> Origin | None:
        """The first birth from which a bad gradient leads to one of these leaves. With None, the first of all."""
        wanted = {id(self._run.training.in_graphs(tensor)) for tensor in spoiled or ()}

        def onwards(node: Node) -> Sequence[Node]:
            return self._spoils.get(node, graph.children.get(node, ()))

        for node, origin in self._born:
            if spoiled is None or any(id(leaf) in wanted for leaf in leaves(reach([node], onwards))):
                return origin
        node = self._first_spoiled
        if node is None:
            return None
        return Origin("NaN", "unknown", f"the backward of {operation(node)}", made_at(node), self._run.step)
