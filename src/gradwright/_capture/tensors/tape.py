"""Autograd inside a Function, in terms of the `gradients` primitive alone.

`backward()` becomes the gradients of the leaves that the Function made, and `.grad` a variable of the recording. A
Function that is called with gradients on is cut out of the graph: its outputs start as new leaves, and its own backward
is recorded wherever a gradient reaches those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..._ir.effects import written
from ..._ir.facts import asks_metadata, shape_only_argument, stops_gradient
from ..._ir.graph import Aten, Block, Kind, Node, Prim, Value, used_in, uses, values_in, walk
from ..._ir.passes.aliases import Aliases
from ..recorder import Recorder
from ..signature import can_require_grad
from .binding import call


@dataclass(frozen=True)
class Cut:
    """A place where autograd stops, and recorded code carries the gradient on.

    `pull` maps a gradient or None for each of `leaves` to one for each of `inputs`.
    """

    inputs: list[torch.Tensor]
    leaves: list[torch.Tensor]
    pull: Callable[[list[Any]], list[Any]]


class Tape:
    """What autograd would know about the tensors inside a Function.

    `origin` gives the value in forward that a residual stands for. `check_local` refuses a tensor from outside.
    """

    def __init__(
        self, recorder: Recorder, origin: Callable[[Value], Value], check_local: Callable[[Value], None]
    ) -> None:
        self.recorder, self.origin, self.check_local = recorder, origin, check_local
        self.forward = recorder.scopes[0]
        self.leaves: dict[Value, torch.Tensor] = {}
        self.grads: dict[Value, Any] = {}
        self.cuts: list[Cut] = []

    def key(self, tensor: torch.Tensor) -> Value:
        return self.origin(self.recorder.arg(tensor))

    @contextmanager
    def mode(self, enabled: bool) -> Iterator[None]:
        before, self.recorder.grad_mode = self.recorder.grad_mode, enabled
        try:
            yield
        finally:
            self.recorder.grad_mode = before

    def declare(self, tensor: torch.Tensor, requires_grad: Any) -> None:
        value = self.key(tensor)
        if requires_grad is not True:
            self.leaves.pop(value, None)
        elif self.recorder.example(tensor).is_leaf and value not in self.forward.block.params:
            self.leaves[value] = tensor
            self.grads.setdefault(value, None)

    def upstream(self, values: Sequence[Value], *, always: bool = False) -> tuple[set[Value], list[Node]]:
        """The tensors that a gradient of `values` may reach, and the branches and loops on the way.

        With `always`, gradients count as on wherever they aren't turned off, as in a backward under `create_graph`.
        """
        scopes = dict.fromkeys([self.forward, *self.recorder.scopes])
        nodes = [(node, always and scope is not self.forward) for scope in scopes for node in scope.block.nodes]
        aliases, staged = Aliases(Block(nodes=[node for node, _ in nodes])), []
        found = set(map(self.origin, values))
        for node, default in reversed(nodes):
            if not (node.blocks or _passes_gradient(node, default)):
                continue
            targets = [value for inner in walk(Block(nodes=[node])) for value in written(inner)]
            if found.intersection(node.results) or any(aliases.overlap(self.origin(t), [*found]) for t in targets):
                if node.blocks:
                    staged.append(node)
                found.update(self.origin(value) for value in uses(node) if _is_real(value))
        for scope in scopes:
            if scope.fork is not None and found.intersection(scope.block.params):
                # What an earlier iteration has added to the graph is not recorded yet.
                raise self.recorder.policy.give_up(scope.fork, entirely=True)
        return found, staged

    def _reached(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[bool]:
        """Whether a gradient of `outputs` reaches each of `inputs`. Where a call has it otherwise, it raises."""
        found, staged = self.upstream([self.key(output) for output in outputs])
        asked = [self.key(tensor) for tensor in inputs]
        for node in staged:
            sides = {frozenset(self.upstream([*used_in(block)])[0].intersection(asked)) for block in node.blocks}
            inner = [value for block in node.blocks for each in block.nodes for value in each.results]
            if len(sides) > 1 and inner and (fork := self.recorder.home(inner[0]).fork) is not None:
                raise self.recorder.policy.give_up(fork)
        if staged:
            return [value in found for value in asked]
        edge, nodes = torch.autograd.graph.get_gradient_edge, set()
        pending: list[Any] = [edge(example).node for example in self.recorder.example(outputs) if example.requires_grad]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [following for following, _ in node.next_functions]
        return [example.requires_grad and edge(example).node in nodes for example in self.recorder.example(inputs)]

    def requires_grad(self, tensor: torch.Tensor) -> bool:
        """True if `tensor` does in every call, because it comes from one of the leaves."""
        if not self.leaves or not can_require_grad(self.recorder.example(tensor)):
            return False
        found, staged = self.upstream([self.key(tensor)])
        leaves = [leaf for value, leaf in self.leaves.items() if value in found]
        return not staged and any(self._reached([tensor], leaves))

    def _sparse(
        self, outputs: Sequence[Any], inputs: Sequence[Any], seeds: Sequence[Any], retain: bool, create: bool
    ) -> list[Any]:
        """With None for an input that isn't used."""
        reached = self._reached(outputs, inputs)
        used = [tensor for tensor, is_used in zip(inputs, reached, strict=True) if is_used]
        if not used:
            return [None] * len(inputs)
        found = self.recorder.prim("gradients", tuple(outputs), tuple(used), tuple(seeds), retain, create)
        results = iter([found[index] for index in range(len(used))])
        return [next(results) if is_used else None for is_used in reached]

    def _across_cuts(self, outputs: Sequence[Any], seeds: Sequence[Any], create: bool) -> tuple[list[Any], list[Any]]:
        """`outputs` and their seeds, followed by the inputs of each cut and the gradients that it gives those."""
        outputs, seeds = list(outputs), list(seeds)
        for cut in self.cuts[::-1]:
            grads = self._sparse(outputs, cut.leaves, seeds, True, create)
            if any(grad is not None for grad in grads):
                with self.mode(create):
                    pairs = [pair for pair in zip(cut.inputs, cut.pull(grads), strict=True) if pair[1] is not None]
                    outputs += [tensor for tensor, _ in pairs]
                    seeds += [self._fitted(grad, tensor) for tensor, grad in pairs]
        return outputs, seeds

    def _fitted(self, grad: torch.Tensor, tensor: torch.Tensor) -> Any:
        """What the engine does to a gradient that a Function returns."""
        recorder = self.recorder
        return call(recorder, "type_as", call(recorder, "sum_to_size", grad, recorder.fact("sizes", tensor)), tensor)

    def gradients(
        self, outputs: Sequence[Any], inputs: Sequence[Any], seeds: Sequence[Any], retain: bool, create: bool
    ) -> list[Any]:
        outputs, seeds = self._across_cuts(outputs, seeds, create)
        return self._sparse(outputs, inputs, seeds, retain, create)

    def backward(
        self, outputs: Sequence[Any], inputs: Sequence[Any] | None, seeds: Sequence[Any], retain: bool, create: bool
    ) -> None:
        recorder = self.recorder
        outputs, seeds = self._across_cuts(outputs, seeds, create)
        found = self.upstream([self.key(output) for output in outputs])[0]
        found = found if inputs is None else set(map(self.key, inputs))
        # Asking for a leaf that one side of a branch has made freezes that branch, whose other side may lead outside.
        leaves = [self.key(leaf) for value, leaf in self.leaves.items() if value in found]
        for value in found - self.leaves.keys():
            self.check_local(value)
        grads = self._sparse(outputs, [self.leaves[value] for value in leaves], seeds, retain, create)
        with self.mode(create):
            for value, grad in zip(leaves, grads, strict=True):
                old = self.grads.get(value)
                if grad is not None and old is None:
                    self.grads[value] = call(recorder, "clone", grad)
                elif grad is not None:
                    self.grads[value] = call(recorder, "add" if create else "add_", old, grad)

    def cut(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], pull: Callable[[Any], Any]) -> list[Any]:
        """Returns what stands for `outputs` in the graph."""
        recorder = self.recorder
        # An input needs a gradient in some calls only. With this added, it can be given one in all.
        anchors = [
            call(recorder, "requires_grad_", call(recorder, "new_zeros", call(recorder, "detach", t), ()))
            for t in inputs
        ]
        leaves = [call(recorder, "requires_grad_", call(recorder, "detach", output)) for output in outputs]
        anchored = [call(recorder, "add", tensor, anchor) for tensor, anchor in zip(inputs, anchors, strict=True)]
        self.cuts.append(Cut(anchored, leaves, pull))
        return [call(recorder, "clone", leaf) for leaf in leaves]

    def escapes(self, results: Sequence[Any]) -> bool:
        """Whether a derivative of `results` could reach a cut, and end there."""
        leaves = {self.recorder.known_value(leaf) for cut in self.cuts for leaf in cut.leaves}
        return bool(leaves) and not leaves.isdisjoint(self.upstream(list(values_in(results)), always=True)[0])


def _is_real(value: Value) -> bool:
    dtype = value.dtype
    return value.kind is Kind.TENSORS or (dtype is not None and (dtype.is_floating_point or dtype.is_complex))


def _passes_gradient(node: Node, default: bool) -> bool:
    if asks_metadata(node) or stops_gradient(node):
        return False
    if isinstance(node, Prim):
        return node.name != "gradients" or bool(node.args[4])
    takes_only_shape = isinstance(node, Aten) and shape_only_argument(node) == "self" and not written(node)
    return (default if node.grad_mode is None else node.grad_mode) and not takes_only_shape
