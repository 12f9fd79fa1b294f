"""Notices graphs that outlive their step, and follows whether a backward ever needs them."""

import collections
import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._findings.finding import Finding
from ..._findings.text import in_bytes
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..evidence import holders, values
from ..evidence.graph import Graph, children
from ..evidence.holders import Holder
from ..probes.stamps import made_at, stamp_of, step_of
from ..run import Backward, Run
from ..wording import count
from . import holding

# Steps whose graphs are alive at once: enough to look for the holder, and enough to tell of it while the run goes on.
_SUSPICIOUS, _CERTAIN = 12, 100
_MOST_SEARCHES = 6
# What a node weighs without its saved tensors, roughly.
_NODE_BYTES = 400


class _Token:
    """Kept in a node's metadata, since a node has no weak references."""


@dataclass(eq=False)
class _Suspicion:
    finding: Finding
    step: int
    # Dies with the first of the held graphs.
    oldest: "weakref.ref[Any]"
    held: int
    name: str = ""
    update: int = 0
    # How many backward passes have run through that graph since. Graphs that are kept for one aren't a leak.
    uses: int = 0
    told: bool = False

    def used(self, grads: Any) -> None:
        self.uses += 1


def _groups(found: Iterable[tuple[Holder, Node]]) -> list[list[tuple[Holder, Node]]]:
    groups: dict[tuple[str, str | None], list[tuple[Holder, Node]]] = collections.defaultdict(list)
    for holder, node in found:
        groups[holder.group, holder.scope].append((holder, node))
    return list(groups.values())


def _bytes(nodes: Sequence[Node], parameters: set[int]) -> int:
    tensors = [saved.tensor for node in nodes for saved in private.saved_by(node) if values.is_readable(saved.tensor)]
    storages = {memory.start: len(memory) for memory in map(values.memory_of, tensors)}
    return sum(length for start, length in storages.items() if start not in parameters) + _NODE_BYTES * len(nodes)


class HeldGraphs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._across: _Suspicion | None = None
        self._within: _Suspicion | None = None
        self._threshold, self._searches = _SUSPICIOUS, 0
        # Variables that are known to hold graphs for a backward.
        self._in_use: set[str] = set()
        # Those of them that have held graphs over many steps, and then let them go.
        self._patient: set[str] = set()
        self._largest_step, self._was_large = 0, False
        self._gap = 128
        run.stamps.countdown[0] = self._gap

    def backward_begins(self, backward: Backward, found: list[tuple[Holder, Any]]) -> None:
        self._in_use.update(holder.name for holder, node in holders.graphs(found) if node in backward.graph.children)

    def step_ended(self, backward: Backward | None) -> None:
        run = self._run
        if run.deep or self._was_large:
            self._was_large = False
            self._largest_step = max(self._largest_step, sum(nodes for _, nodes in run.stamps.generation.alive()))
        self._gap = run.stamps.countdown[0] = max(32, 3 * self._largest_step // 2) if run.step > 1 else 128
        self._settle_within()
        held = len(run.stamps.generations) - 1
        if self._across is not None:
            self._follow(self._across, held)
        elif held >= self._threshold and self._searches < _MOST_SEARCHES:
            self._searches += 1
            self._across = self._across_steps(backward)
            self._threshold = max(_SUSPICIOUS, 2 * (len(run.stamps.generations) - 1))

    def _follow(self, suspicion: _Suspicion, held: int) -> None:
        run, finding = self._run, suspicion.finding
        if suspicion.oldest() is not None:
            suspicion.held = held
            if held >= _CERTAIN and not suspicion.told and not self._is_needed(suspicion):
                self._tell(suspicion)
            return
        self._across = None
        if suspicion.uses:
            self._patient.add(suspicion.name)
            run.ledger.withdraw(finding, "a later backward used those graphs, and then they were freed")
        elif held >= suspicion.held - 1:
            bounded = f"{finding.message}, up to a limit of {count(held, 'step')}"
            run.ledger.withdraw(finding, "it has stopped growing")
            run.report(replace(finding, severity="note", message=bounded), suspicion.step)
            self._searches = _MOST_SEARCHES - 1
        elif not suspicion.told:
            self._tell(suspicion)

    def _is_needed(self, suspicion: _Suspicion) -> bool:
        """Held for one late backward, or for all those of one update, as in backpropagation through time."""
        training = self._run.training
        one_update = training.made > 0 and training.last_update <= suspicion.update + 1
        return suspicion.uses in (1, 2) or (suspicion.uses > 0 and one_update)

    def _tell(self, suspicion: _Suspicion) -> None:
        suspicion.told = True
        self._run.report(suspicion.finding, suspicion.step)

    def run_ended(self) -> None:
        across = self._across
        if across is not None and self._is_needed(across):
            self._run.ledger.withdraw(across.finding, "a later backward used those graphs")
        elif across is not None and not across.told:
            # A leak grows to the end. What has stayed level is a constant, such as a table that is built once.
            steps = self._run.step - across.step
            if across.held - _SUSPICIOUS >= steps // 16:
                self._tell(across)
        if self._within is not None and not self._within.uses:
            self._tell(self._within)

    def _parameters(self) -> set[int]:
        leaves = (leaf.reference() for leaf in list(self._run.training.leaves.values()))
        return {
            values.memory_of(t).start for t in leaves if isinstance(t, torch.nn.Parameter) and values.is_readable(t)
        }

    def _across_steps(self, backward: Backward | None) -> _Suspicion | None:
        run = self._run
        needed = (len(run.stamps.generations) - 1) // 2
        candidates = []
        for group in _groups(holders.graphs(run.look())):
            graph = Graph(node for _, node in group)
            seen = len(holding.old_steps(run, graph.operations))
            # Only the ends of a long container were looked at.
            if seen >= min(needed, 24):
                links = {
                    made_at(c)[:1] for n in graph.operations for c in graph.children[n] if step_of(c) != step_of(n)
                }
                holder, node = group[-1]
                candidates.append(((seen, made_at(node)[:1] in links, holder.scope is None), holder, node, graph))
        if not candidates:
            return self._cycle()
        most = max(rank[0] for rank, *_ in candidates)
        _, holder, node, graph = max(candidates, key=lambda item: (item[0][0] >= most - 2, *item[0][1:], item[0][0]))
        if holder.name in self._patient:
            return None
        steps = holding.old_steps(run, graph.operations)
        old = [n for n in graph.operations if step_of(n) in steps]
        weight = in_bytes(_bytes(old, self._parameters()) / len(steps))
        growth = f"{count(round(len(old) / len(steps)), 'node')} and about {weight}"
        finding = holding.finding_for(
            run, holder, node, f"keeps the graphs of past steps alive: {growth} for each", backward
        )
        oldest = next(n for n in reversed(old) if step_of(n) == sorted(steps)[1])
        return self._suspect(finding, [oldest], len(run.stamps.generations) - 1, holder)

    def _suspect(self, finding: Finding, nodes: Sequence[Node], held: int, holder: Holder) -> _Suspicion:
        token = nodes[0].metadata["gradwright.alive"] = _Token()
        suspicion = _Suspicion(
            finding, self._run.step, weakref.ref(token), held, holder.name, self._run.training.last_update
        )
        for node in nodes:
            node.register_prehook(suspicion.used)
        return suspicion

    def _cycle(self) -> _Suspicion | None:
        """No variable leads to the old graphs, so they hold themselves."""
        run = self._run
        before = len(run.stamps.generations)
        if run.ledger.has("leak") or (gc.isenabled() and gc.collect() and len(run.stamps.generations) < before // 2):
            return None
        old = [g for step, g in list(run.stamps.generations.items()) if step < run.step - 1]
        if len(old) < _SUSPICIOUS // 2:
            return None
        lines = collections.Counter(site for generation in old for site, _ in generation.alive())
        nodes = sum(nodes for generation in old for _, nodes in generation.alive())
        growth = f"{count(round(nodes / len(old)), 'node')} more in each"
        finding = holding.cycle(run, growth, tuple(site for site, _ in lines.most_common(1)))
        return _Suspicion(finding, run.step, weakref.ref(old[1]), len(old) + 1)

    def many_nodes(self) -> None:
        """Far more nodes since the last backward than a step needs, as in validation without no_grad."""
        run = self._run
        self._gap = run.stamps.countdown[0] = self._gap + self._gap // 4
        if self._within is not None or private.is_recording() or private.in_backward():
            return
        if sum(nodes for _, nodes in run.stamps.generation.alive()) < max(24, self._largest_step):
            return
        self._was_large = True
        for group in _groups(holders.graphs(run.look())):
            holder, node = group[-1]
            if holder.name in self._in_use or holder.scope == "forward" or step_of(node) != run.step:
                continue
            pieces = self._pieces(group)
            if len(pieces) >= _SUSPICIOUS and step_of(pieces[0]) == run.step:
                graph = Graph(pieces)
                each = in_bytes(_bytes(graph.operations, self._parameters()) / len(pieces))
                finding = holding.finding_for(
                    run, holder, node, f"collects graphs that no backward uses: about {each} for each entry"
                )
                self._within = self._suspect(finding, pieces, 0, holder)
                return

    def _pieces(self, group: list[tuple[Holder, Node]]) -> list[Node]:
        """The separate graphs that a container or a running total holds. A recurrence is one graph."""
        node = group[-1][1]
        pieces = sorted({n for _, n in group if step_of(n) == self._run.step}, key=private.sequence_number)
        if len(group) == 1 and node.name().startswith(("AddBackward", "CatBackward")):
            pieces = []
            while stamp_of(node) is stamp_of(group[0][1]) and len(below := children(node)) == 2:
                node, piece = below
                pieces.insert(0, piece)
        if len(pieces) < 2:
            return []
        first, last = (set(Graph([piece]).operations) for piece in (pieces[0], pieces[-1]))
        # They may share the likes of a weight's transpose.
        return pieces if len(first & last) * 2 < len(first) and len(last) < 2 * len(first) else []

    def _settle_within(self) -> None:
        suspicion = self._within
        if suspicion is not None and suspicion.uses:
            self._in_use.add(suspicion.name)
            self._within = None
        elif suspicion is not None and (suspicion.oldest() is None or self._run.step > suspicion.step + _CERTAIN):
            self._within = None
            self._tell(suspicion)
