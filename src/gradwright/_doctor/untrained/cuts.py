"""In a deep step: where the way from a parameter to the loss leaves the graph."""

import ast
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, final

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._findings.finding import Finding, Location
from ..._torch_private import autograd as private
from ..._torch_private.autograd import Node
from ..._torch_private.functions import base_of, next_node_number
from ..._torch_private.modes import inside_forward
from .. import codes
from ..evidence import flow, rewrite, source, values
from ..evidence.graph import Graph, children, leaves
from ..evidence.sites import Site, Stack, all_frames, place, places
from ..evidence.values import tensors_among
from ..probes.operations import Operation
from ..probes.stamps import made_at
from ..run import Backward, Run
from ..wording import with_code

_SOURCES, _CUTS, _TERM = "gradwright.sources", "gradwright.cuts", "gradwright.adds a term"
_NUMBER, _WEIGHTED = "gradwright.adds a number", "gradwright.weighted"
_MOST_CUTS, _MOST_PER_TENSOR = 256, 8
_NEAR, _MOST_NEAR = 6, 64
_ESCAPES = {"item", "float", "int", "tolist", "numpy", "array"}
_COPIES = {"tensor", "as_tensor", "new_tensor", "asarray"}
_CASTS = {"long", "int", "bool", "short", "byte", "to", "type", "type_as"}
_CHOICES = {
    "argmax",
    "argmin",
    "argsort",
    "gt",
    "ge",
    "lt",
    "le",
    "eq",
    "ne",
    "max",
    "min",
    "topk",
    "sort",
    "multinomial",
}
# Whoever puts a gradient through one of these wants no derivative of it.
_ON_PURPOSE = {"detach", "data", "sign", "sgn", *_CHOICES}
# These take only a tensor's size and type.
_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones"}
_SHAPE_ONLY |= {"new_full", "new_empty", "new", "isfinite", "isnan", "isinf", "requires_grad"}
# Each result comes from one argument, so one that has no graph has lost none.
_ONE_FOR_EACH = {"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"}


@final
@dataclass(eq=False)
class Cut:
    stack: Stack
    operation: str
    # "operation", "no_grad", "checkpoint", "function", "store" or "gradient".
    how: str
    # One bit for each leaf behind it.
    sources: int
    sequence: int
    # The value went on as a Python number or an array, where we can't follow it.
    escaped: bool = False
    # The sequence numbers of the nodes just behind it.
    near: set[int] = field(default_factory=set)
    # False if a package other than torch made it.
    by_user: bool = True
    # Whether it is the `sample` of a distribution that has an `rsample`.
    is_sample: bool = False
    # For a gradient: whether it is by the network's inputs, and has not been cut again on purpose since.
    is_derivative: bool = False

    def describe(self) -> tuple[str, Location | None, str]:
        """What happens, where, and the fix."""
        name, here, site = self.operation, place(self.stack), next(iter(self.stack), None)
        if self.how == "checkpoint":
            edit = rewrite.with_keyword(site, ["checkpoint", "checkpoint_sequential"], "use_reentrant", False)
            what = "a reentrant checkpoint builds no graph when none of its inputs requires a gradient"
            return what, here, with_code("Use the other kind of checkpoint.", edit)
        if self.how == "function":
            return (
                "a Function's forward uses a tensor that is not among its inputs",
                here,
                "Pass it to apply, and return its gradient.",
            )
        if self.how == "gradient":
            edit = rewrite.with_keyword(site, ["grad"], "create_graph", True)
            return "this gradient is computed with no graph of its own", here, with_code("Give it one.", edit)
        statement = source.statement_at(site)
        if self.how == "no_grad" and statement and statement.calls("sample") and not source.gradients_off(self.stack):
            edit = rewrite.renamed(statement, "sample", "rsample") if self.is_sample else None
            advice = "Use rsample(), or weight log_prob() by the reward."
            return "sample() has no gradient", here, with_code(advice, edit)
        if self.how == "store":
            advice = "Compute with the result itself, as in F.linear(x, weight), or use torch.func.functional_call."
            return "writing a result into a parameter copies its numbers and drops its graph", here, advice
        if self.how == "no_grad":
            switch = source.gradients_off(self.stack) or turned_off(site.code.co_filename for site in self.stack)
            advice = "Run this with gradients on. To update a tensor under no_grad, write into it: w -= rate * w.grad."
            return "gradients are off here", switch or here, advice
        if name in _ESCAPES or self.escaped:
            name = name if name in _ESCAPES else "this line"
            return (
                f"{name} takes the value out of PyTorch",
                here,
                "Keep it a tensor, and compute with torch operations.",
            )
        if name in _COPIES:
            return (
                f"torch.{name} copies the numbers and drops their graph",
                here,
                "Join tensors with torch.stack or torch.cat.",
            )
        if name in ("detach", "data"):
            return (
                f".{name} cuts the graph",
                here,
                f"Remove the .{name}, or move it to the one use that shouldn't train.",
            )
        if name in _CASTS or name in _CHOICES:
            return f"{name} gives integers or booleans, which have no gradient", here, _SMOOTH
        return f"{name} has no gradient", here, _SMOOTH

    def finding(self, subject: str, afterword: str = "") -> Finding:
        what, cause, fix = self.describe()
        used = place(self.stack, "this runs without a graph") if self.how == "no_grad" else None
        return codes.CUT(f"{subject}: {what}", cause, related=places(cause, used), help=f"{fix}\n{afterword}".strip())


_SMOOTH = "Train on a smooth stand-in, such as softmax or sigmoid, or use hard + soft - soft.detach()."


def turned_off(files: Iterable[str]) -> Location | None:
    def turns_off(statement: source.Statement) -> bool:
        bare = isinstance(statement.node, ast.Expr)
        return bare and any("False" in ast.unparse(call) for call in statement.calls("set_grad_enabled"))

    statement = source.find(dict.fromkeys(files), turns_off)
    return statement and statement.at()


def cuts_at(node: Node) -> list[Cut]:
    """Those behind the node's operands that have no graph."""
    return list(node.metadata.get(_CUTS, ()))


def number_added(node: Node) -> float:
    """For a sum of scalars: its operand that has no graph, and to which no cut could be followed. 0 if it has none."""
    return float(node.metadata.get(_NUMBER, 0))


def is_weighted(node: Node) -> bool:
    """Whether this is a product of two tensors."""
    return bool(node.metadata.get(_WEIGHTED))


def _constant(operand: Any) -> float:
    if values.is_float(operand) and not (operand.requires_grad or operand.is_complex()):
        return float(operand)
    return operand if isinstance(operand, float) else 0.0


class Cuts:
    """Follows where gradients are cut.

    Each node knows the leaves behind it, and each tensor with no graph the cuts that its value came through.
    """

    def __init__(self, run: Run, node_made: Callable[[Node], None]) -> None:
        self._run, self._node_made = run, node_made
        self._bits: Any = WeakIdKeyDictionary()
        self._next_bit = 0
        self._through: Any = WeakIdKeyDictionary()
        self._cuts: dict[tuple[Stack, str], Cut] = {}
        # Of the latest deep backward: the cuts whose results were part of its loss, those that may have been, and
        # the lines that built its graph.
        self._reaching: list[Cut] = []
        self._escaped: list[Cut] = []
        self._sites: set[Site] = set()
        # The leaves that this step has used, and the results of lines that threw theirs away.
        self.used = 0
        self.dropped: list[Cut] = []
        self._stored: list[Cut] = []

    def bit(self, leaf: torch.Tensor) -> int:
        if leaf not in self._bits:
            # Short-lived leaves, such as inputs, share the upper bits, so that the numbers stay small.
            self._next_bit += 1
            self._bits[leaf] = 1 << (self._next_bit if self._next_bit < 8192 else 8192 + self._next_bit % 8192)
        bit: int = self._bits[leaf]
        return bit

    def bits(self, parameters: Iterable[torch.Tensor]) -> int:
        found = 0
        for parameter in parameters:
            found |= self.bit(self._run.training.in_graphs(parameter))
        return found

    def _behind(self, start: Node, *, is_new: bool = True) -> int:
        pending = [start]
        while pending:
            node = pending[-1]
            metadata = node.metadata
            if _SOURCES in metadata:
                pending.pop()
                continue
            below = children(node)
            known = [child.metadata.get(_SOURCES) for child in below]
            if None in known:
                pending += (child for child, sources in zip(below, known, strict=True) if sources is None)
                continue
            sources = 0
            for each in known:
                sources |= each
            if private.is_leaf_node(node):
                sources = self.bit(node.variable)
            elif is_new:
                self._node_made(node)
            metadata[_SOURCES] = sources
        found: int = start.metadata[_SOURCES]
        return found

    def sources_of(self, node: Node) -> int:
        """One bit for each leaf behind the node."""
        return self._behind(node, is_new=False)

    @property
    def escapes(self) -> list[Cut]:
        """Those of the latest deep backward's step whose value went on as a Python number."""
        return [cut for cut in self._escaped if cut.escaped]

    def _sources(self, tensor: torch.Tensor) -> int:
        node, base = private.node_of(tensor), base_of(tensor)
        if node is not None:
            return self._behind(node)
        return self.bit(base if base is not None and base.requires_grad else tensor)

    def through(self, tensor: torch.Tensor) -> tuple[Cut, ...]:
        found: tuple[Cut, ...] = self._through.get(tensor, ()) if self._through else ()
        return found

    def step_ended(self) -> None:
        self._cuts, self.used, self.dropped, self._stored = {}, 0, [], []

    def _cut(self, op: Operation, sources: int) -> Cut | None:
        how, frame = "operation", op.frame
        if not torch.is_grad_enabled():
            how = "function" if inside_forward() and not torch.is_inference_mode_enabled() else "no_grad"
        if how == "function":
            callers = (f for f in all_frames(frame) if f.f_globals.get("__name__") == "torch.utils.checkpoint")
            checkpoint = next(callers, None)
            how, frame = ("checkpoint", checkpoint) if checkpoint else (how, frame)
        stack = self._run.user.stack(frame)
        key = (stack, op.name if how == "operation" else how)
        if key not in self._cuts:
            if len(self._cuts) >= _MOST_CUTS:
                return None
            inner = list(itertools.takewhile(lambda f: not self._run.user.owns(f), all_frames(op.frame)))
            modules = [str(f.f_globals.get("__name__")) for f in inner]
            samplers = [f for f in inner if f.f_code.co_name == "sample"][-1:]
            self._cuts[key] = Cut(
                stack,
                op.name,
                how,
                0,
                next_node_number(),
                by_user=all(module.partition(".")[0] in ("torch", "gradwright") for module in modules),
                is_sample=any(getattr(f.f_locals.get("self"), "has_rsample", False) is True for f in samplers),
            )
        cut = self._cuts[key]
        cut.sources |= sources
        if len(cut.near) < _MOST_NEAR:
            nodes = (private.node_of(tensor) for tensor in op.inputs if tensor.requires_grad)
            cut.near.update(map(private.sequence_number, Graph(filter(None, nodes), _NEAR).operations))
        return cut

    def operation_ran(self, op: Operation) -> bool:
        """Whether it did nothing but extend the graph."""
        if op.name in _SHAPE_ONLY:
            return False
        if op.inputs[1:] and (op.spelling == "set_data" or op.in_place):
            self._note_stored(op)
        inputs = op.inputs[:1] if op.name in ("to", "type_as", "view_as", "expand_as", "reshape_as") else op.inputs
        inputs = inputs[1:] if op.name == "new_tensor" else inputs
        outputs, escapes = op.outputs, op.name in _ESCAPES and not isinstance(op.result, torch.Tensor)
        if not (outputs or escapes):
            return False
        cuts = dict.fromkeys(cut for tensor in inputs for cut in self.through(tensor))
        graded = [tensor for tensor in inputs if tensor.requires_grad]
        if cuts and (op.name in _ON_PURPOSE or not torch.is_grad_enabled()):
            cuts = dict.fromkeys(replace(cut, is_derivative=False) if cut.is_derivative else cut for cut in cuts)
        made = False
        for output in outputs if graded else ():
            node = private.node_of(output) if output.requires_grad and torch.is_grad_enabled() else None
            if (
                node is None
                and output.requires_grad
                and torch.is_grad_enabled()
                and not any(output is t for t in graded)
            ):
                # A view of a parameter that has been updated. It is new, so it can be asked for its own node.
                node = output.grad_fn
            if node is not None:
                made, sources = True, self._behind(node)
                self.used |= sources
                if cuts:
                    node.metadata.setdefault(_CUTS, {}).update(cuts)
                    node.metadata[_TERM] = op.name in ("add", "sub") and not output.dim()
                elif op.name in ("add", "sub") and output.numel() == 1:
                    node.metadata[_NUMBER] = sum(map(_constant, op.args[:2]))
                if op.name == "mul" and len(inputs) > 1:
                    node.metadata[_WEIGHTED] = True
                self._note_dropped(op, sources)
        kept = [o for o in outputs if not any(o is tensor for tensor in graded)]
        in_part = op.name not in _ONE_FOR_EACH and any(not o.requires_grad for o in kept)
        if graded and (escapes or (kept and not made) or in_part):
            sources = 0
            for tensor in graded:
                sources |= self._sources(tensor)
            self.used |= sources
            cut = self._cut(op, sources)
            cuts.update(dict.fromkeys([cut] if cut else ()))
        for cut in cuts if escapes else ():
            cut.escaped = True
        for output in kept if cuts else ():
            if not (made and output.requires_grad):
                self._through[output] = tuple(cuts)[:_MOST_PER_TENSOR]
        return made and not cuts

    def gradients_computed(self, backward: Backward, results: Iterable[Any]) -> None:
        """By autograd.grad, without create_graph."""
        cut = Cut(backward.record.stack, "grad", "gradient", 0, backward.record.sequence)
        for node in backward.nodes:
            cut.sources |= self._behind(node)
        weights = self.bits(p for optimiser in self._run.training.optimisers for p in optimiser.parameters)
        cut.is_derivative = not any(self._sources(tensor) & weights for tensor in backward.inputs)
        for result in tensors_among(results):
            self._through[result] = (cut,)

    def forget_tensors(self) -> None:
        self._bits.clear()
        self._through.clear()

    def _note_stored(self, op: Operation) -> None:
        """A result that is written into a parameter, through .data or under no_grad, takes no graph along."""
        target, given = op.inputs[0], op.inputs[1:]
        hidden = op.spelling == "set_data" or any(cut.operation == "data" for cut in self.through(target))
        if hidden or (target.requires_grad and not torch.is_grad_enabled()):
            sources = 0
            for tensor in given:
                if tensor.requires_grad:
                    sources |= self._sources(tensor)
                for earlier in self.through(tensor):
                    sources |= earlier.sources
            if sources and self._run.stamps.forward_start is not None and len(self._stored) < _MOST_CUTS:
                self._stored.append(Cut(self._run.user.stack(op.frame), op.name, "store", sources, 0))

    def _note_dropped(self, op: Operation, sources: int) -> None:
        if not op.in_place and len(self.dropped) < _MOST_CUTS and torch.nn.Parameter in map(type, op.inputs):
            self.dropped.append(Cut(self._run.user.stack(op.frame), op.name, "operation", sources, 0))

    def backward_begins(self, backward: Backward) -> None:
        graph, start = backward.graph, self._run.stamps.forward_start or 0
        reaching = [cut for node in graph.operations for cut in node.metadata.get(_CUTS, ())]
        reaching += (cut for tensor in (*backward.roots, *leaves(graph.children)) for cut in self.through(tensor))
        escaped = [cut for cut in self._cuts.values() if cut.escaped and start <= cut.sequence]
        self._reaching = sorted(dict.fromkeys(reaching), key=lambda cut: cut.sequence)
        self._escaped = escaped + self._stored
        self._sites = {site for node in graph.operations for site in made_at(node)} if escaped else set()
        self._sites.update(backward.record.stack)
        for node in graph.operations if backward.record.accumulates else ():
            for cut in node.metadata.get(_CUTS, ()) if node.metadata.get(_TERM) else ():
                if cut.how == "gradient":
                    self._run.report(cut.finding("a term of the loss is a constant, and trains nothing"))

    def guilty(self, leaf: torch.Tensor | None = None) -> Cut | None:
        """The cut that keeps the latest deep backward from `leaf`, or from any."""
        cuts = (cut for cut in (*self._reaching, *self._escaped) if leaf is None or cut.sources & self.bit(leaf))
        files, sure = self._run.user.files, self._reaching
        return next(
            (c for c in cuts if c in sure or c.how == "store" or flow.leads_to(c.stack, self._sites, files)), None
        )
