"""Terms of a loss that train nothing, or are cut on their way, while other terms train the same parameters.

Most cuts are meant: targets, baselines, rewards, attacks. So each rule here asks for evidence of a slip.
"""

from collections.abc import Iterator

from ..._findings.finding import Finding
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from .. import codes
from ..evidence import flow, source
from ..evidence.graph import VIEWS, Graph, leaves, operation
from ..evidence.sites import Stack, places
from ..probes.stamps import made_at, where
from ..run import Backward, Run
from ..untrained.cuts import Cut, Cuts, cuts_at, is_weighted, number_added
from .picture import Picture
from .split import Split, split

_PATIENCE = 200
# What makes a loss of a residual, and what else may lie between the two. No layer does.
_PENALTIES = {"pow", "abs", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "linalg_vector_norm", "norm"}
_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "neg", "sqrt", "mean", "sum", "cat", "stack", "index", "clone", "to_copy"),
    *("relu", "clamp", "clamp_min", "max", "log", "where", "masked_fill", "copy_slices", *VIEWS),
}


def _is_weighing(node: Node) -> bool:
    return is_weighted(node) or operation(node) in ("exp", "dot", "mm")


class _Loss:
    """One deep backward."""

    def __init__(self, run: Run, cuts: Cuts, graph: Graph, parts: Split, changing: list[Node]) -> None:
        """`changing` are the sums that add another plain number than they did in the deep step before."""
        self._changing = changing
        self._run, self._cuts, self._graph, self._parts = run, cuts, graph, parts
        owners = run.training.graph_owners()
        trained = {owners[id(leaf)] for leaf in leaves(graph.children) if id(leaf) in owners}
        # The parameters of the optimizers that this loss trains. Any others are a teacher's or an opponent's.
        self._weights = cuts.bits(parameter for optimiser in trained for parameter in optimiser.parameters)
        self._start = max((record.sequence for record in run.passes if record.accumulates), default=0)
        self._numbers = set(map(private.sequence_number, graph.operations))
        self._users: dict[Cut, list[Node]] = {}
        for node in graph.operations:
            for cut in cuts_at(node):
                self._users.setdefault(cut, []).append(node)

    def _matters(self, cut: Cut) -> bool:
        return bool(cut.sources & self._weights) and cut.sequence >= self._start and cut.by_user and bool(cut.stack)

    def constants(self) -> Iterator[tuple[Cut, Node]]:
        """The cuts behind terms that have no graph, each with the node that adds the term."""
        adders = [node for node in self._parts.sums if operation(node) in ("add", "sub", "rsub")]
        own = set(map(private.sequence_number, (*self._parts.sums, *self._parts.terms)))
        found = [(cut, node) for node in adders for cut in cuts_at(node)]
        for node in self._changing:
            escapes = (cut for cut in self._cuts.escapes if cut.sequence <= private.sequence_number(node))
            files, site = self._run.user.files, made_at(node)[:1]
            found += [(cut, node) for cut in escapes if site and flow.leads_to(cut.stack, site, files)]
        # As in `soft + (hard - soft).detach()`, where the constant only sets the value that is shown.
        if any(cut.near & own for cut, _ in found):
            return
        for node in adders:
            behind = [cut for cut, adder in found if adder is node and self._matters(cut)]
            # A constant that is used elsewhere too may cancel there, as the maximum in a log-sum-exp does.
            if behind and all(user in adders for cut in behind for user in self._users.get(cut, ())):
                yield behind[0], node

    def findings(self) -> Iterator[Finding]:
        for cut, node in self.constants():
            # What is computed under no_grad and subtracted is a baseline.
            if not (cut.how == "no_grad" and operation(node) != "add" and not cut.is_sample):
                yield self._at(cut, "a term of the loss is a constant, and trains nothing", node, "it is added here")
        for cut, users in self._users.items():
            if cut.is_derivative and self._matters(cut) and any(self._is_penalised(u, cut) for u in users):
                subject = "the loss treats this derivative as a constant, so its part of the gradient is missing"
                yield self._at(cut, subject, users[0], "it enters the loss here")
            elif cut.is_sample and self._matters(cut) and (user := self._decoder(cut, users)):
                subject = "what is computed from this sample doesn't train the layers before it"
                yield self._at(cut, subject, user, "it is used here")
        for node in filter(self._is_a_flat_sample, self._graph.operations):
            message = (
                "what is computed from this sample doesn't train the layers before it: normal has a gradient of zero"
            )
            yield codes.CUT(message, where(node), help="Write it as mean + std * torch.randn_like(mean).")

    def _is_a_flat_sample(self, node: Node) -> bool:
        """`torch.normal` of a trained mean, on its way into other layers, with no reward to weight its density."""
        if not node.name().startswith("NormalBackward") or not self._cuts.sources_of(node) & self._weights:
            return False
        above = self._graph.above([node])
        onwards = any(
            self._cuts.sources_of(other) & self._weights & ~self._cuts.sources_of(node)
            for other in self._graph.parents[node]
        )
        return onwards and not any(map(_is_weighing, above))

    @staticmethod
    def _at(cut: Cut, subject: str, node: Node, note: str) -> Finding:
        finding = cut.finding(subject)
        used = where(node, note)
        is_elsewhere = used is not None and finding.cause is not None and used.line != finding.cause.line
        return codes.CUT(
            finding.message, finding.cause, related=places(None, used if is_elsewhere else None), help=finding.help
        )

    def _is_penalised(self, user: Node, cut: Cut) -> bool:
        """A gradient that moves an input or a weight goes through layers next. One that is fed back stays linear."""
        trained = self._cuts.sources_of(user) & self._weights
        if trained and not trained & cut.sources and operation(user) in (*_PENALTIES, "sub"):
            # It is the target of other layers.
            return False
        names = set(map(operation, self._graph.above([user])))
        return bool(names & _PENALTIES) and names <= _PENALTIES | _ARITHMETIC

    def _decoder(self, cut: Cut, users: list[Node]) -> Node | None:
        """The node that takes a sample on into other layers, unless the loss has another way to train its source."""
        onwards = [node for node in users if not self._cuts.sources_of(node) & cut.sources]
        # The same loss must use the distribution's parameters, as a KL term does. Otherwise the sample is just data.
        if not onwards or not cut.near & self._numbers or source.gradients_off(cut.stack):
            return None
        # A log-probability that is weighted by a reward gives the gradient in another way.
        scored = self._graph.above(node for node in users if node not in onwards)
        if any(_is_weighing(node) for node in scored if node not in users):
            return None
        files, sites = self._run.user.files, {site for node in scored for site in made_at(node)[:1]}
        if any(flow.leads_to(other.stack, sites, files) for other in self._cuts.escapes):
            return None
        # Whoever calls both knows the difference.
        return None if source.find(files, lambda statement: statement.calls("rsample")) else onwards[0]


class Terms:
    def __init__(self, run: Run, cuts: Cuts, picture: Picture) -> None:
        self._run, self._cuts, self._picture = run, cuts, picture
        # With the step. They wait, since a parameter that stays untrained says more about the same line.
        self._found: dict[Finding, int] = {}
        # By the sum that adds it: a plain number in a loss. One that comes from the model differs from step to step.
        self._numbers: dict[Stack, float] = {}

    def backward_begins(self, backward: Backward) -> None:
        """In a deep step."""
        if not backward.record.accumulates:
            return
        parts = split(backward.graph)
        numbers = {made_at(node): (node, number) for node in parts.sums if (number := number_added(node))}
        changing = [node for at, (node, number) in numbers.items() if self._numbers.get(at, number) != number]
        self._numbers.update((at, number) for at, (_, number) in numbers.items())
        loss = _Loss(self._run, self._cuts, backward.graph, parts, changing)
        for finding in loss.findings():
            self._found.setdefault(finding, self._run.step)
        self._picture.add(backward, parts, [cut for cut, _ in loss.constants()])

    def step_ended(self) -> None:
        if self._run.step % _PATIENCE == 0:
            self.run_ended()

    def run_ended(self) -> None:
        ledger, found, self._found = self._run.ledger, self._found, {}
        trouble = ledger.last_trouble()
        for finding, step in found.items():
            if not ledger.knows(finding) and (trouble is None or step > trouble):
                ledger.add(finding, step, counted=False)
