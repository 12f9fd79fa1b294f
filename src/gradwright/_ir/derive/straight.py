"""The unit for straight-line code. Only one of its outputs has a gradient.

So it is reached by backward exactly when all of its operators would be, and each gradient is None where eager's is.
"""

from collections.abc import Sequence
from typing import Any

from ..builder import substituted
from ..graph import Block, Node, Value
from ..typed.operators import apply, aten, base_of
from ..units import Unit
from .assembly import Draft, Setting, assembled, tokens, with_calls, without_autograd
from .residuals import bytes_of, cheapest, free_in, needed_for, split
from .reverse import flows, is_spent, opened, reached, reverse, saved_by


def straight_unit(setting: Setting, nodes: Sequence[Node], outputs: list[Value], root: Value | None) -> Unit:
    """`root` is the output that has a gradient, if one has."""
    typed, pool, active = setting.builder(nodes[-1].location), opened(nodes), setting.active
    plain = Block(tokens(len(outputs)), with_calls(nodes), list(outputs))
    renamed: dict[Value, Any] = {}
    if root is None:
        forward = Block([], without_autograd(pool, renamed), substituted(outputs, renamed))
        return assembled(setting, nodes, plain, forward, [], [None] * len(outputs), ())

    makers, inputs = {node.results[0]: node for node in pool}, free_in(nodes)
    public = {base_of(value, makers) for value in (*inputs, *outputs) if not setting.is_private(value)}
    live = reached(nodes, [root], active)
    flowing = [node for node in nodes if node.results[0] in live and flows(node, active)]
    # What eager saves, and others could overwrite, is saved too. Backward has a name of its own for it, because only
    # the reads that eager makes may see a change.
    saved = [value for node in flowing for value in saved_by(node) if base_of(value, makers) in public]
    twins = {value: typed.like(value) for value in dict.fromkeys(saved)}
    grad = typed.like(root)
    grads = {root: grad}
    reverse(typed, nodes, grads, active, twins)
    grads = {value: grads[value] for value in inputs if value in grads}
    early, late = split(typed.nodes, [grad])
    late, pool = needed_for(late, grads.values()), pool + early
    wanted = [value for value in free_in(late, grads.values()) if value is not grad]

    def cost(value: Value) -> int:
        if value in public:
            return 2 * bytes_of(value)
        return 0 if value in inputs else bytes_of(value) // (2 if value in outputs else 1)

    kept = cheapest(pool, wanted, cost, twins.values())
    backward = without_autograd(needed_for(pool, wanted, kept) + late, renamed)
    spends = frozenset([outputs.index(root)] if any(map(is_spent, flowing)) else [])
    draft = Draft(backward, grad, {value: substituted(term, renamed) for value, term in grads.items()}, spends=spends)

    renamed, typed.nodes = {twin: value for value, twin in twins.items()}, []
    residuals = [apply(typed, aten.clone.default, value) if value in public else value for value in kept]
    steps = without_autograd(pool + typed.nodes, renamed)
    results = substituted([*outputs, *twins, *residuals], renamed)
    held = free_in(needed_for(steps, substituted(wanted, renamed)), substituted(wanted, renamed))
    drafts = [draft if value is root else None for value in outputs]
    forward = Block([], needed_for(steps, results), results)
    return assembled(setting, nodes, plain, forward, [*twins.values(), *kept], drafts, held)
