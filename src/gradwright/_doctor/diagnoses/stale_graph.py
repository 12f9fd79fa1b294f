"""A backward that runs into a graph which an earlier one has used."""

import ast
from collections.abc import Sequence

import torch

from ..._findings.finding import Finding
from ..._torch_private.autograd import Node, sequence_number
from .. import codes
from ..evidence import holders, rewrite, source
from ..evidence.graph import Graph, leaves
from ..evidence.holders import Holder
from ..evidence.sites import Stack, parting, place, places
from ..evidence.source import Store
from ..probes.stamps import Stamp, made_at, stamp_of, step_of
from ..run import Backward, Pass, Run
from ..training import Optimiser
from ..wording import listed, with_code
from . import built_outside, detaching

MESSAGE = "backward through the graph a second time"
_MOST_CARRIERS = 8
_NOT_RETAIN = "retain_graph=True would not help: the old graph would grow, and its weights are out of date."


def _lines(stack: Stack) -> list[tuple[str, int]]:
    return [(site.code.co_filename, site.line) for site in stack]


class StaleGraphs:
    def __init__(self, run: Run) -> None:
        self._run = run
        # By a node's sequence number: who held it when this step's forward began. It may be rebound by the backward.
        self._held: dict[int, list[Holder]] = {}
        # By a node's sequence number: the pass inside a Function's backward that ran on into it.
        self._overrun: dict[int, Pass] = {}

    def nested_backward(self, backward: Backward, outer: Backward | None) -> None:
        """In a deep step. A recomputation should begin at detached inputs, and so have only nodes of its own."""
        if outer is not None and backward.record.accumulates and not backward.record.retains:
            numbers = [n for n in map(sequence_number, backward.graph.operations) if n < outer.record.sequence]
            own = set(map(sequence_number, outer.graph.operations)) if numbers else set()
            self._overrun.update({number: backward.record for number in numbers if number in own})

    def _freed_from_inside(self, backward: Backward, failed: Stamp | None) -> Finding | None:
        overrun, self._overrun = self._overrun, {}
        nodes = (
            n for n in reversed(backward.graph.operations) if stamp_of(n) is failed and sequence_number(n) in overrun
        )
        if (node := next(nodes, None)) is None:
            return None
        inner = overrun[sequence_number(node)]
        return codes.SHARED_GRAPH(
            "this backward() inside a Function's backward runs on into the graph outside the Function, and frees it",
            inner.at(),
            related=places(None, place(made_at(node), "the outer pass needs this again")),
            help="Recompute from copies of the inputs that have had .detach().requires_grad_(), and return their "
            ".grad. Pass every other result that the recomputation uses to apply too.",
        )

    def forward_begins(self) -> None:
        self._held, self._overrun = self._holders(), {}

    def _holders(self) -> dict[int, list[Holder]]:
        found: dict[int, list[Holder]] = {}
        for holder, node in holders.graphs(self._run.look()):
            found.setdefault(sequence_number(node), []).append(holder)
        return found

    def remember(self, backward: Backward) -> None:
        """Who used each result. If the next backward shares part of this graph, one of those lines may be the cause."""
        graph = backward.graph
        backward.record.users = {
            sequence_number(node): [(sequence_number(parent), made_at(parent)) for parent in graph.parents[node]]
            for node in graph.operations
        }
        for old in list(self._run.passes)[-8:-4]:
            old.users = None

    def freed(self, backward: Backward, failed: Stamp | None) -> Finding | None:
        if self._overrun and (inside := self._freed_from_inside(backward, failed)):
            return inside
        latest = self._run.passes[-1].sequence if self._run.passes else 0
        nodes = [n for n in backward.graph.operations if stamp_of(n) is failed and sequence_number(n) < latest]
        if not nodes:
            return None
        earlier = [p for p in self._since(nodes[-1]) if not p.retains] or self._since(nodes[-1])
        return self._carried(backward, nodes[-1]) or self._shared(backward, nodes[-1], earlier[0])

    def outdated(self, backward: Backward, node: Node) -> Finding | None:
        """For an in-place error: `retain_graph=True` may have let backward reach a graph from an earlier step."""
        return self._carried(backward, node) if any(p.retains for p in self._since(node)) else None

    def _since(self, node: Node) -> list[Pass]:
        """The passes that may have run through `node`."""
        number = sequence_number(node)
        return [p for p in self._run.passes if p.sequence > number and (p.users is None or number in p.users)] or [
            p for p in self._run.passes if p.sequence > number
        ]

    def _crossings(self, graph: Graph, node: Node, start: int) -> list[tuple[Node, Node]]:
        """The edges on the way to `node` that lead from a node numbered `start` or later to an older one."""
        on_way = graph.above([node])
        return [
            (user, old)
            for user in graph.operations
            if user in on_way and sequence_number(user) >= start
            for old in graph.children[user]
            if old in on_way and sequence_number(old) < start
        ]

    def _holder(self, old: Node, user: Stack) -> tuple[Holder, Store | None] | None:
        number, uses = sequence_number(old), list(filter(None, map(source.statement_at, user)))
        # A variable of the training loop is a better name than a function's argument.
        outer = {site.code.co_name for site in self._run.user.stack()}
        candidates = [*self._held.get(number, ()), *self._holders().get(number, ())]
        stores = [(holder, source.store_of(holder, self._run.user.files, made_at(old))) for holder in candidates]

        def rank(item: tuple[Holder, Store | None]) -> tuple[bool, ...]:
            holder, store = item
            return (
                store is not None and not isinstance(store.statement.node, ast.For),
                any(use.mentions(holder.name) for use in uses),
                holder.scope is None or bool(holder.keys),
                holder.scope in outer,
            )

        return max(stores, key=rank, default=None)

    def _carried(self, backward: Backward, node: Node) -> Finding | None:
        """None unless this very call has run since `node` was made, which puts the node in an earlier iteration."""
        run, now, graph = self._run, backward.record, backward.graph
        number = sequence_number(node)
        again = [p for p in run.passes if p.sequence > number and _lines(p.stack) == _lines(now.stack)]
        if not again:
            return None
        start = max(run.stamps.forward_start or 0, again[-1].sequence)
        crossings = self._crossings(graph, node, start) or self._crossings(graph, node, again[-1].sequence)
        if not crossings:
            return self._old_loss(backward, again[-1])
        if outside := built_outside.judge(run, backward, node, again[-1].sequence):
            return outside
        found = [(user, old, self._holder(old, made_at(user))) for user, old in crossings]
        user, old, named = max(found, key=lambda item: (item[2] is not None, bool(item[2] and item[2][1])))
        holder, store = named or (None, None)
        made, used = parting(made_at(old), made_at(user)), parting(made_at(user), made_at(old))
        if holder is None and (statement := source.statement_at(made[0] if made else None)):
            # Its variable has been rebound since. The line that computed it may still say which it was.
            stores = list(source.stores_in(statement))
            store = next((s for s in stores if s.accumulates), stores[-1] if stores else None)
            holder = store and store.holder
        name = f"`{store.name}`" if store else f"`{holder.path}`" if holder else "a tensor"
        cause = store.statement.at() if store else place(made) or place(used) or now.at()
        first = next((p for p in self._since(node) if not p.retains), None)
        related = places(
            cause,
            place(made_at(user), f"step {now.step} uses it here"),
            place(made, "it was computed here")
            if store and not any(map(store.statement.covers, made_at(old)))
            else None,
            first.at(f"this {first.name} freed that graph")
            if first
            else again[-1].at("retain_graph=True keeps that graph"),
        )
        message = f"{name} carries the graph of step {step_of(node) or again[0].step} into step {now.step}"
        if first is None:
            message += ", where backward finds that what it saved has been overwritten since"
        advice = self._advice(backward, old, holder, store, name, start)
        closing = _NOT_RETAIN if first else "retain_graph=True only turns one error into another here, and can go."
        return codes.CARRIED_GRAPH(message, cause, related=related, help=f"{closing}\n{advice}")

    def _other_carriers(self, graph: Graph, start: int, holder: Holder) -> list[tuple[Holder, Store]]:
        """The other variables that bring an old graph in. Curing one would only move the error to the next."""
        fresh = graph.under(graph.roots, lambda node: sequence_number(node) < start)
        needed = self._run.training.owners().keys() - set(map(id, leaves(fresh)))
        tops = [node for node in fresh if sequence_number(node) < start and graph.parents[node]][:_MOST_CARRIERS]
        tops = [top for top in tops if needed.isdisjoint(map(id, leaves(graph.under([top]))))]
        held = [(h, top) for top in tops for h in self._held.get(sequence_number(top), ())]
        uses = {
            top: [s for user in graph.parents[top] for s in map(source.statement_at, made_at(user)) if s]
            for top in tops
        }
        found = {
            other.name: (other, store)
            for other, top in held
            if other.name != holder.name and any(use.mentions(other.name) for use in uses[top])
            if (store := source.store_of(other, self._run.user.files, made_at(top))) is not None
        }
        return list(found.values())

    def _advice(
        self, backward: Backward, old: Node, holder: Holder | None, store: Store | None, name: str, start: int
    ) -> str:
        run, graph = self._run, backward.graph
        renewed = {made_at(node) for node in graph.operations if sequence_number(node) >= start}
        owners = run.training.owners()
        afresh = {id(leaf) for leaf in leaves(graph.under(graph.roots, lambda node: sequence_number(node) < start))}
        only_here = [leaf for leaf in leaves(graph.under([old])) if id(leaf) in owners and id(leaf) not in afresh]
        if only_here:
            names = listed([run.training.name_of(leaf) for leaf in only_here])
            return f"Compute that value again in each step. Detaching it would stop the training of {names}."
        if reset := detaching.own_reset(run, backward.record, holder):
            return reset
        if store is None:
            return detaching.advice(
                run, f"Detach {name}.", backward.record, None, holder, made_at(old), renewed, is_carried=True
            )
        once = store.statement.function is None or store.statement.function.name in ("__init__", "main", "train")
        once = once and not any(isinstance(node, ast.For | ast.While) for node in store.statement.around)
        if once and any(id(leaf) in owners for leaf in leaves(graph.under([old]))):
            return (
                f"It is computed once, from weights that train. If it should follow them, as a penalty does, compute "
                f"{name} in each step. If it is a fixed target, detach it."
            )
        if store.accumulates and any(map(store.statement.covers, made_at(backward.nodes[0])[:1])):
            return f"{name} is the loss, and still has the last step's in it. Start it from 0 in each step."
        if store.how == "add" and any(h.name == holder.name for h in self._in_use(graph, start) if holder):
            return f"Empty {name} after each backward. If later steps need the old entries, detach those."
        if holder is not None and (others := self._other_carriers(graph, start, holder)):
            names = listed([store.name, *(other.name for _, other in others)])
            are_states = all(each.how != "add" for each in (store, *(other for _, other in others)))
            edit = (
                detaching.after_backward(run, backward.record, [holder, *(h for h, _ in others)])
                if are_states
                else None
            )
            return with_code(f"Keep the values of {names} without their graphs: each would cause this error.", edit)
        opening = "Keep its value without the graph."
        return detaching.advice(run, opening, backward.record, store, holder, made_at(old), renewed, is_carried=True)

    def _in_use(self, graph: Graph, start: int) -> list[Holder]:
        held = holders.graphs(self._run.look())
        return [holder for holder, node in held if node in graph.children and sequence_number(node) >= start]

    def _old_loss(self, backward: Backward, last: Pass) -> Finding:
        """The whole graph is older than the last backward from this line."""
        now, root = backward.record, backward.nodes[0]
        made = parting(made_at(root), now.stack)
        if self._run.training.last_update == last.update:
            message = f"this {now.name} runs more than once on one forward pass, and the first run frees it"
            edit = self._retain(now)
            return codes.SHARED_GRAPH(
                message,
                now.at(),
                related=places(now.at(), place(made, "the loss was computed here")),
                help=with_code("Add the losses up and call backward once, or keep the graph.", edit),
            )
        return codes.CARRIED_GRAPH(
            f"the loss of step {now.step} was computed in step {step_of(root) or last.step}, before the last update",
            place(made) or now.at(),
            related=places(None, now.at(f"this {now.name} has already freed that graph")),
            help=f"Run the forward pass again in each step, inside the loop.\n{_NOT_RETAIN}",
        )

    @staticmethod
    def _retain(record: Pass) -> str | None:
        site = record.stack[0] if record.stack else None
        return rewrite.with_keyword(site, ["backward" if record.accumulates else "grad"], "retain_graph", True)

    def _shared(self, backward: Backward, node: Node, first: Pass) -> Finding:
        """Two different backward calls on one forward pass."""
        run, now, graph = self._run, backward.record, backward.graph
        shared = leaves(graph.under([node]))
        stepped = [o for o in run.training.optimisers if o.last and o.last.number > first.update]
        crossings = self._crossings(graph, node, first.sequence)
        old = crossings[0][1] if crossings else self._last_shared(graph, node, first)
        named = self._holder(old, made_at(crossings[0][0]) if crossings else ())
        holder = named[0] if named else None
        name = f"`{holder.path}`" if holder else "a result"
        message = f"two backward passes share the graph of {name}, and the first, in step {first.step}, frees it"
        second = now.at(f"this {now.name} needs it again")
        computed = place(parting(made_at(old), now.stack), "it was computed here")
        if not first.accumulates and run.ledger.absorb(codes.CUT.number, first.at()):
            edit = rewrite.with_keyword(first.stack[0], ["grad"], "create_graph", True)
            advice = with_code("The loss uses this gradient, so it needs a graph of its own.", edit)
            return codes.SHARED_GRAPH(message, first.at(), related=places(first.at(), second, computed), help=advice)
        if not stepped:
            advice = "Add the two losses up and call backward once, or keep the graph for the second."
            advice = (
                advice
                if first.accumulates
                else "Keep the graph, with create_graph=True if the loss uses this gradient."
            )
            related = places(first.at(), second, computed)
            return codes.SHARED_GRAPH(message, first.at(), related=related, help=with_code(advice, self._retain(first)))
        freed = first.at(f"this {first.name} frees it")
        if self._trains(stepped, shared):
            use = parting(made_at(crossings[0][0]), made_at(old)) if crossings else ()
            advice = (
                f"retain_graph=True would end in an in-place error, since {stepped[0].title} has changed the weights. "
                f"If the second loss should train them, compute {name} again after that step. If not, detach it."
            )
            harmless = self._trains_only_others(backward, old, stepped)
        else:
            others = (first.users or {}).get(sequence_number(old), ())
            own = {sequence_number(other) for other in graph.operations}
            use = next((parting(stack, made_at(old)) for number, stack in others if number not in own), ())
            advice = f"The first loss trains only {stepped[0].title}'s parameters, so give it {name} without the graph."
            # A gradient that hasn't been zeroed since is still to be applied, by another optimizer.
            owners = run.training.owners()
            harmless = not any(id(leaf) in owners and leaf.grad is not None and leaf.grad.any() for leaf in shared)
            if not harmless:
                advice = (
                    f"If the first loss should train only {stepped[0].title}'s parameters, give it {name} without the "
                    "graph. If it should train what comes before too, call backward once, on the sum of the losses."
                )
        line = source.statement_at(use[0]) if use else None
        # In a function that both losses may call, it would cut both.
        harmless = harmless and line is not None and line.runs_in((*first.stack, *now.stack))
        edit = rewrite.with_method(line, holder.name, "detach()") if harmless and holder else None
        cause = place(use) or first.at()
        related = places(cause, freed, second, computed)
        return codes.SHARED_GRAPH(message, cause, related=related, help=with_code(advice, edit))

    def _trains_only_others(self, backward: Backward, old: Node, stepped: Sequence[Optimiser]) -> bool:
        """Whether the second loss has parameters of its own, and nothing goes on to apply it to the shared ones."""
        own = leaves(backward.graph.under(backward.graph.roots, lambda node: node is old))
        shared = leaves(backward.graph.under([old]))
        others = [optimiser for optimiser in self._run.training.optimisers if optimiser not in stepped]
        if self._trains(stepped, own) or self._trains(others, shared) or not self._trains(others, own):
            return False
        names = {optimiser.name.rpartition(".")[2] for optimiser in stepped}
        steps = (s for s in source.statements(self._run.user.files) if s.calls("step") and any(map(s.mentions, names)))
        return len(list(steps)) <= len(stepped)

    @staticmethod
    def _last_shared(graph: Graph, node: Node, first: Pass) -> Node:
        """Where both losses were built before either backward: the newest node above `node` that the first ran."""
        ran = [other for other in graph.above([node]) if sequence_number(other) in (first.users or ())]
        return max(ran, key=sequence_number, default=node)

    @staticmethod
    def _trains(optimisers: Sequence[Optimiser], tensors: Sequence[torch.Tensor]) -> bool:
        held = {id(parameter) for optimiser in optimisers for parameter in optimiser.parameters}
        return any(id(tensor) in held for tensor in tensors)
