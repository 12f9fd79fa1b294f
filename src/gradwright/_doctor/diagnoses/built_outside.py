"""A graph that was built outside the training loop, by a rollout or a precomputation, and that every step runs into.

The variables that bring it into the loss are only its last hops, and there may be several. The cause is the statement
that began it, where one fix is enough.
"""

import ast

from ..._findings.finding import Finding
from ..._torch_private.autograd import Node, is_leaf_node, sequence_number
from .. import codes
from ..evidence import rewrite, source
from ..evidence.graph import leaves
from ..evidence.sites import Stack, places
from ..evidence.source import Statement
from ..probes.stamps import made_at, where
from ..run import Backward, Run
from ..wording import listed, with_code


def _training_loop(stack: Stack) -> Statement | None:
    """The innermost statement on the way to the backward that is in a loop."""
    return next((s for s in map(source.statement_at, stack) if s is not None and s.loop is not None), None)


def _is_outside(made: Stack, backward: Stack, inside: Statement) -> bool:
    """False if the stack isn't known in whole, as outside a deep step."""
    # A caller of both that has no source, such as a worker's start-up code, says nothing.
    callers = {site.code for site in backward}
    statements = [s for site in made if (s := source.statement_at(site)) is not None or site.code not in callers]
    if not made or made[-1].code is not backward[-1].code:
        return False
    return not any(s is None or s.node is inside.loop or inside.loop in s.around for s in statements)


def _no_grad(statement: Statement) -> str | None:
    """Only for a statement that one line can hold."""
    if hasattr(statement.node, "body"):
        return None
    return rewrite.edit(rewrite.REPLACE, statement, f"with torch.no_grad(): {ast.unparse(statement.node)}")


class _Built:
    def __init__(self, run: Run, backward: Backward, start: int, inside: Statement) -> None:
        self._run, self._graph, stack = run, backward.graph, backward.record.stack
        graph = self._graph
        self._fresh = graph.under(graph.roots, lambda node: sequence_number(node) < start)
        old = [node for node in self._fresh if sequence_number(node) < start]
        within = [node for node in graph.operations if not _is_outside(made_at(node), stack, inside)]
        mixed = graph.above(within)
        # Where the old graph enters this step's, and all of it.
        self.tops = [node for node in old if node not in mixed]
        self.nodes = graph.under(self.tops)
        # A function that the loss runs through too can't take the fix.
        self._shared = {site.code for node in within for site in made_at(node)} - {site.code for site in stack}
        starts = [n for n in graph.operations if n in self.nodes and any(map(is_leaf_node, graph.children[n]))]
        self._chains = [chain for node in starts if (chain := self._chain(node))]
        self.beginnings = list(dict.fromkeys(chain[0] for chain in self._chains))

    def _chain(self, node: Node) -> list[Statement]:
        """The statements that made the node and could run under no_grad, the innermost first."""
        sites = [
            s for s in made_at(node) if s.code not in self._shared and s.code.co_name not in ("forward", "__call__")
        ]
        return list(dict.fromkeys(filter(None, map(source.statement_at, sites))))

    def differentiated(self) -> Node | None:
        """A result in it that the loop gives to autograd.grad, and that so must go on requiring a gradient."""
        numbers = {number for record in self._run.passes for number in record.by}
        return next((node for node in self.nodes if sequence_number(node) in numbers), None)

    def advice(self) -> str:
        owners, afresh = self._run.training.graph_owners(), set(map(id, leaves(self._fresh)))
        trained = [leaf for leaf in leaves(self.nodes) if id(leaf) in owners]
        these = "this line" if len(self.beginnings) == 1 else "these lines"
        move = f"Move {these} into the loop, with what follows from the result"
        if only_here := [self._run.training.name_of(leaf) for leaf in trained if id(leaf) not in afresh]:
            return f"{move}. no_grad would stop the training of {listed(only_here)}."
        if (node := self.differentiated()) is not None:
            statement = source.statement_at(next(iter(made_at(node)), None))
            stores = list(source.stores_in(statement)) if statement and self.tops == [node] else []
            edit = None
            if len(stores) == 1 and stores[0].how == "assign" and stores[0].value is not None:
                leaf = f"({ast.unparse(stores[0].value)}).detach().requires_grad_()"
                edit = rewrite.replaced(stores[0].statement, stores[0].value, leaf)
            advice = f"The loop differentiates by a result of it. {move}"
            return with_code(f"{advice}, or make that result a leaf." if edit else f"{advice}.", edit)
        common = [s for s in self._chains[0] if all(s in chain for chain in self._chains)]
        edit = _no_grad(common[0]) if common and not isinstance(common[0].node, ast.Return) else None
        advice = f"Run {these} under torch.no_grad(), so that everything which follows from it is a constant."
        if trained:
            advice = (
                f"If it should follow the weights, compute it in each step. If not: {advice[0].lower()}{advice[1:]}"
            )
        return with_code(advice, edit)


def judge(run: Run, backward: Backward, failed: Node, start: int) -> Finding | None:
    """None if the failed node is no part of such a graph, or if the statement that began it also hands it on."""
    inside = _training_loop(backward.record.stack)
    built = None if inside is None else _Built(run, backward, start, inside)
    if built is None or failed not in built.nodes or not built.beginnings:
        return None
    first, *others = built.beginnings
    is_direct = len(built.tops) == 1 and not others and any(map(first.covers, made_at(built.tops[0])))
    if is_direct and built.differentiated() is None:
        return None
    graph = backward.graph
    users = [user for top in built.tops for user in graph.parents[top] if sequence_number(user) >= start]
    uses = list(dict.fromkeys(where(user, "the loop uses it here") for user in sorted(users, key=sequence_number)))
    now = backward.record
    return codes.CARRIED_GRAPH(
        f"this line builds a graph outside the training loop, and step {now.step} runs into it a second time",
        first.at(),
        related=places(None, *(other.at("so does this") for other in others[:3]), *uses[:3]),
        help=f"retain_graph=True would not help with weights that change.\n{built.advice()}",
    )
