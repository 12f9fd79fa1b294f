"""Updates that never reach the next forward, because that uses a copy of the weights from before them."""

import torch

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from .. import codes
from ..evidence import rewrite, source
from ..evidence.graph import VIEWS, leaves, operation
from ..evidence.sites import place, places
from ..probes.stamps import made_at
from ..run import Backward, Run
from ..training import Optimiser
from ..wording import listed, with_code

# After an optimizer's first few updates, only one in this many is looked at.
_EVERY, _MOST_LOOKS = 8, 24
# A larger graph that lasts is state that is carried on, and no copy.
_MOST_NODES = 8


def _autocast_is_on() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


class OutdatedCopies:
    def __init__(self, run: Run) -> None:
        self._run, self._looks = run, 0
        # For the next backward: the number of the first node that is new enough, and whether autocast was on.
        self._due: dict[Optimiser, tuple[int, bool]] = {}

    def updating(self, optimiser: Optimiser) -> None:
        is_sampled = optimiser.updates <= _EVERY or optimiser.updates % _EVERY == 0
        if not is_sampled or self._looks >= _MOST_LOOKS or optimiser.last is None or private.in_backward():
            return
        if _autocast_is_on():
            self._due[optimiser] = optimiser.last.sequence, True
        elif optimiser.updates == 2 and optimiser.previous is not None:
            # A value that is one update behind may have been fetched ahead on purpose.
            self._due[optimiser] = optimiser.previous.sequence, False

    def backward_ended(self, backward: Backward) -> None:
        """After it, since an old graph that PyTorch objects to has a diagnosis of its own."""
        for optimiser, (start, in_autocast) in list(self._due.items()):
            own = {id(parameter) for parameter in optimiser.parameters}
            self._looks += 1
            if self._looks >= _MOST_LOOKS or not own.isdisjoint(map(id, leaves(backward.graph.children))):
                del self._due[optimiser]
                if finding := self._judge(backward, optimiser, start, in_autocast):
                    self._run.ledger.add(finding, self._run.step, counted=False)

    def _judge(self, backward: Backward, optimiser: Optimiser, start: int, in_autocast: bool) -> Finding | None:
        graph = backward.graph
        fresh = graph.under(graph.roots, lambda node: private.sequence_number(node) < start)
        unseen = {id(parameter) for parameter in optimiser.parameters}.difference(map(id, leaves(fresh)))
        copies: dict[Node, list[torch.Tensor]] = {}
        for top in (node for node in fresh if private.sequence_number(node) < start and node not in graph.roots):
            below = graph.under([top])
            names = [operation(node) for node in below if not private.is_leaf_node(node)]
            held = [leaf for leaf in leaves(below) if id(leaf) in unseen]
            is_copy = "to_copy" in names if in_autocast else not VIEWS.issuperset(names)
            if held and is_copy and len(names) <= _MOST_NODES:
                copies[top] = held
        if not copies:
            return None
        top = min(copies, key=private.sequence_number)
        stepped = optimiser.last.stack if optimiser.last else ()
        switch = source.switched_by(stepped, "autocast", outermost=True) if in_autocast else None
        parameters = [leaf for node in (copies if in_autocast else [top]) for leaf in copies[node]]
        subject = f"the updates of {listed(list(dict.fromkeys(map(self._run.training.name_of, parameters))))}"
        related = place(stepped, "this updates the weights, and not the copy")
        if in_autocast:
            return codes.OUTDATED_COPY(
                f"{subject} never reach the next forward: autocast keeps its low-precision copy of each weight until "
                "its outermost block ends, and this block spans several updates",
                switch or place(made_at(top)),
                related=places(None, related),
                help="Put the block inside the loop, around forward and the loss only. "
                + with_code("Or empty its cache after each update.", self._emptied(optimiser)),
            )
        return codes.OUTDATED_COPY(
            f"{subject} never reach the next forward: it goes on using what this line computed before them",
            place(made_at(top)),
            related=places(None, related),
            help="Compute it again in each step: inside the loop, or in forward and not in __init__.",
        )

    @staticmethod
    def _emptied(optimiser: Optimiser) -> str | None:
        step = source.statement_at(optimiser.last.stack[0]) if optimiser.last and optimiser.last.stack else None
        return (
            rewrite.edit(rewrite.AFTER, step, "torch.clear_autocast_cache()") if step and step.calls("step") else None
        )
