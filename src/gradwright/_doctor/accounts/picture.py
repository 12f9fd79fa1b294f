"""The picture of the terms of each loss against the layers that they reach."""

import collections
from collections.abc import Sequence

from ..._findings.sources import line_at
from ..._report.grid import Grid
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..evidence.sites import Site, Stack
from ..history import natural_order
from ..probes.stamps import made_at
from ..run import Backward, Run
from ..untrained.cuts import Cut, Cuts, cuts_at
from .split import Split
from .updates import Updates

_MOST_LOSSES, _MOST_TERMS, _MOST_CHARACTERS = 6, 12, 64
_LEGEND = {
    "good": "trains it",
    "idle": "gives it a gradient that no optimizer has",
    "bad": "comes from it, but the graph is cut, on purpose or not",
}
# A place, a text, and by layer, its state.
_Row = tuple[str, str, dict[str, str]]


def _text(site: Site) -> str:
    """The expression, or where Python doesn't know its columns, the line."""
    first, last, start, end = site.span or (None,) * 4
    line = line_at(site.code.co_filename, site.line)
    text = line.encode()[start:end].decode(errors="replace") if first == last == site.line else line
    text = text.strip()
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


class Picture:
    def __init__(self, run: Run, cuts: Cuts, updates: Updates) -> None:
        self._run, self._cuts, self._updates = run, cuts, updates
        # By the call of backward, as its latest deep step showed them.
        self._rows: dict[Stack, list[_Row]] = {}

    def add(self, backward: Backward, parts: Split, constants: Sequence[Cut]) -> None:
        stack, training = backward.record.stack, self._run.training
        if stack not in self._rows and len(self._rows) >= _MOST_LOSSES:
            return
        owners = training.owners()
        layers = [
            (leaf.layer, self._cuts.bits([tensor]), id(tensor) in owners or not owners)
            for leaf in list(training.leaves.values())
            if leaf.layer and (tensor := leaf.reference()) is not None and not leaf.is_input
        ]

        def row(site: Site, reached: int, cut: int) -> _Row:
            states = {layer: "bad" for layer, bit, _ in layers if bit & cut}
            states |= {layer: "good" if applied else "idle" for layer, bit, applied in layers if bit & reached}
            return site.at().brief, _text(site), states

        terms: dict[Site, list[Node]] = collections.defaultdict(list)
        for node in parts.terms:
            for site in (stack if private.is_leaf_node(node) else made_at(node))[:1]:
                terms[site].append(node)
        rows = []
        for site, nodes in list(terms.items())[:_MOST_TERMS]:
            reached = cut = 0
            for node in nodes:
                reached |= self._cuts.sources_of(node)
            for node in backward.graph.under(nodes):
                for each in cuts_at(node):
                    cut |= each.sources
            rows.append(row(site, reached, cut))
        self._rows[stack] = rows + [row(cut.stack[0], 0, cut.sources) for cut in constants[:_MOST_TERMS]]

    def run_ended(self) -> None:
        rows = [row for rows in self._rows.values() for row in rows]
        leaves = list(self._run.training.leaves.values())
        names = {layer for _, _, states in rows for layer in states}
        layers = sorted(names.union(leaf.layer for leaf in leaves if not leaf.is_input) - {""}, key=natural_order)
        notes = []
        for title, passes in self._updates.fed.items():
            counts = collections.Counter(at.brief for record in passes if (at := record.at()))
            calls = [line + (f" ({times} times)" if times > 1 else "") for line, times in counts.items()]
            notes.append(f"An update of {title} applies the backward() at {' and '.join(calls)}.")
        if rows and names:
            cells = tuple((at, text, tuple(states.get(layer, "") for layer in layers)) for at, text, states in rows)
            grid = Grid("Terms of the loss against layers", tuple(layers), cells, _LEGEND, tuple(notes))
            self._run.ledger.report._pictures = [grid]
