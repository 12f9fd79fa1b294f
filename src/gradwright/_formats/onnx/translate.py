"""From the nodes of an exported graph to ONNX's: operators, branches, loops, guards and named calls."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from ..._ir.graph import GUARD_PREFIX
from ..._objects.trees import leaves
from ..._torch_private import onnx as private
from ..._torch_private.operators import Overload, schema
from . import operators, sizes, symbolic
from .graph import Graph, Lacking, Tensor
from .marks import MARK, ONLY_IF, Named
from .named import Derived, Library, call_named, read_float

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass
class Job:
    """What the graphs of one model share."""

    calls: Sequence[Named]
    # The Functions whose bodies come from their own `symbolic`.
    own_bodies: frozenset[Any]
    # Whether the operators of the other calls go into the graph itself.
    inline: bool = False
    # The values that tracing made up, by placeholder.
    constants: dict[Node, torch.Tensor] = field(default_factory=dict)
    library: Library = field(default_factory=Library)
    # The calls whose bodies came from `symbolic`.
    served: list[symbolic.Served] = field(default_factory=list)


def _holds_tensors(node: Node) -> bool:
    return node.op == "get_attr" or any(isinstance(x, torch.Tensor) for x in leaves(node.meta.get("val")))


def _is_check(node: Node) -> bool:
    is_marker = node.target is MARK or node.target is ONLY_IF
    return isinstance(node.target, Overload) and not is_marker and not schema(node.target).returns


def _flags_of(nodes: Sequence[Node]) -> dict[Node, Any]:
    """For each node that eager may not run, the node that says whether it does."""
    flags, taken = {}, None
    for node in nodes:
        if node.target is ONLY_IF:
            taken = node.args[0] if node.args[1] else None
        elif taken is not None:
            flags[node] = taken
    return flags


@contextlib.contextmanager
def _lying_in(named: Named) -> Iterator[None]:
    try:
        yield
    except Lacking as lack:
        lack.inside = lack.inside or named
        raise


class Frame:
    """Translates `nodes` into a graph.

    The operators inside a named call go to its body. If something outside reads one, as backward reads a residual, it
    is computed there again.
    """

    def __init__(self, job: Job, g: Graph, nodes: Sequence[Node], outer: Frame | None = None) -> None:
        self.job, self.g, self.nodes, self.outer = job, g, nodes, outer
        self.order = {node: number for number, node in enumerate(nodes)}
        self.flags = _flags_of(nodes)
        self.values: dict[Node, Any] = {}
        # In a body: each parameter with its name, and the caller's value for it.
        self.params: list[tuple[str, Tensor, Tensor]] = []

    def evaluate(self, g: Graph, number: Any) -> Tensor:
        return sizes.compute(g, private.formula(number), self._symbol)

    def _symbol(self, symbol: Any) -> Tensor:
        for node in self.nodes:
            found = [x.shape if isinstance(x, torch.Tensor) else x for x in leaves(node.meta.get("val"))]
            defines = isinstance(node.target, Overload) and not schema(node.target).name.startswith("sym_")
            if defines and any(isinstance(x, _SYMBOLIC) and private.formula(x).has(symbol) for x in leaves(found)):
                if symbol.name.startswith("s") or node in self.values:
                    break
                self._compute(node)
                return sizes.compute(self.g, symbol, self._outer_symbol)
        return self._outer_symbol(symbol)

    def _outer_symbol(self, symbol: Any) -> Tensor:
        if self.outer is None:
            raise Lacking("a size can't be worked out from the tensors")
        value = sizes.compute(self.outer.g, symbol, self.outer._symbol)
        if self.outer.g is self.g:
            return value
        param = self.parameter("size", value)
        self.g.root.known[symbol] = lambda: param
        return param

    def parameter(self, name: str, given: Tensor) -> Tensor:
        param = replace(self.g.fresh(given.dtype), fake=given.fake)
        self.params.append((name, param, given))
        if given.fake is not None:
            sizes.note_sizes(param)
        return param

    def read(self, node: Node) -> Any:
        if node not in self.values and not _holds_tensors(node):
            return node.meta.get("val")
        if node in self.job.constants:
            return replace(operators.constant(self.g, self.job.constants[node]), fake=node.meta["val"])
        if node not in self.values and node.op == "get_attr":
            self._translate(node)
        elif node not in self.values and node not in self.order:
            assert self.outer is not None
            self.values[node] = self.parameter("outside", self.outer.read(node))
        elif node not in self.values:
            self._compute(node)
        return self.values[node]

    def _compute(self, node: Node) -> None:
        needed, pending = {node}, [node]
        while pending:
            for source in pending.pop().all_input_nodes:
                settled = source in self.values or source in needed or source in self.job.constants
                if source in self.order and not settled and _holds_tensors(source):
                    needed.add(source)
                    pending.append(source)
        for each in sorted(needed, key=self.order.__getitem__):
            if each not in self.values:
                self._translate(each)

    @staticmethod
    def _steps(given: Sequence[Node]) -> Iterator[Sequence[Node]]:
        """Single nodes, and calls from mark to mark."""
        nodes = iter(given)
        for node in nodes:
            step = [node]
            while node.target is MARK and (
                len(step) == 1 or (step[-1].target, step[-1].args[1:]) != (MARK, node.args[1:])
            ):
                step.append(next(nodes))
            yield step

    def run(self, results: Sequence[Any], nodes: Sequence[Node] | None = None) -> list[Any]:
        for step in self._steps(self.nodes if nodes is None else nodes):
            node = step[0]
            if node.target is MARK:
                self._named(step)
            elif _is_check(node) or (node.target in (private.BRANCH, private.LOOP) and node not in self.values):
                self._compute(node)
        return [self.read(result) for result in results]

    def _translate(self, node: Node) -> None:
        target: Any = node.target
        out = node.meta.get("val")
        if node.op == "get_attr":
            found: Any = functools.reduce(getattr, target.split("."), node.graph.owning_module)
            if isinstance(found, torch.Tensor):
                found = replace(operators.constant(self.g, getattr(found, "constant", found)), fake=out)
            self.values[node] = found
            return
        args: Any = torch.fx.map_arg(node.args, self.read)
        kwargs: Any = torch.fx.map_arg(node.kwargs, self.read)
        args = [list(arg) if isinstance(arg, list | tuple) else arg for arg in args]
        if target is operator.getitem:
            result = operators.standing_for(args[0][args[1]], out)
        elif target is private.BRANCH:
            result = operators.standing_for(self._branch(*args), out)
        elif target is private.LOOP:
            result = operators.standing_for(self._loop(*args), out)
        elif target is torch.ops.aten._assert_scalar.default:
            condition = private.formula(args[0]) if isinstance(args[0], _SYMBOLIC) else args[0]
            self.g.require(self.g.value(args[0], torch.bool), f"{GUARD_PREFIX}the sizes satisfy {condition}")
            result = None
        elif isinstance(target, Overload):
            taken = functools.partial(self.read, self.flags[node]) if node in self.flags else None
            try:
                with self.g.only_if(taken):
                    result = operators.call(self.g, target, args, dict(kwargs), out)
            except Lacking as lack:
                lack.operator = schema(target).name
                raise
        else:
            raise Lacking(f"the exported graph calls {getattr(target, '__name__', target)}")
        self.values[node] = result

    def _inline(self, module: torch.fx.GraphModule, args: Sequence[Any]) -> list[Tensor]:
        nodes = list(module.graph.nodes)
        inner = Frame(self.job, self.g, nodes, self)
        for node, arg in zip(module.graph.find_nodes(op="placeholder"), args, strict=True):
            inner.values[node] = operators.standing_for(arg, node.meta["val"]) if isinstance(arg, Tensor) else arg
        before, self.g.evaluate = self.g.evaluate, inner.evaluate
        try:
            return inner.run(leaves(_plain(nodes[-1].args[0])))
        finally:
            self.g.evaluate = before

    def _branch(self, condition: Any, then: Any, orelse: Any, operands: Sequence[Any]) -> list[Tensor]:
        g, dtypes = self.g, list[torch.dtype]()
        flag = g.value(condition, torch.bool).reshape()

        def side(module: Any, entered: Callable[[], Tensor]) -> Any:
            def build() -> list[Tensor]:
                results = self._inline(module, operands)
                dtypes[:] = [result.dtype for result in results]
                return results

            return g.subgraph([], build, entered)

        sides = {"then_branch": side(then, lambda: flag), "else_branch": side(orelse, lambda: ~flag)}
        return g.node("If", [g.checked(flag)], dtypes, **sides)

    def _loop(self, condition: Any, body: Any, carried: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
        def goes_on(values: Sequence[Tensor]) -> Tensor:
            return self._inline(condition, [*values, *others])[0].reshape()

        def step(_: Tensor, *values: Tensor) -> list[Tensor]:
            results = self._inline(body, [*values, *others])
            return [goes_on(results), *results]

        return self.g.loop(None, carried, step, goes_on(carried))

    def _named(self, step: Sequence[Node]) -> None:
        first, *inside, last = step
        given: Any = first.args[0]
        returned: Any = last.args[0]
        named = self.job.calls[int(str(first.args[1]))]
        own = named.function in self.job.own_bodies
        if self.job.inline and not own:
            with _lying_in(named):
                self.run(returned, inside)
            return
        body = Frame(self.job, Graph(lambda g, number: body.evaluate(g, number)), inside, self)
        derived = body.g.floats.as_shipped = Derived(body.g, named)
        for name, node in zip(named.inputs, given, strict=False):
            body.values[node] = body.parameter(name, self.read(node))
        fakes = [node.meta["val"] for node in returned]
        with _lying_in(named):
            if own:
                results = symbolic.body(named, body.g, [param for _, param, _ in body.params], fakes)
            else:
                for name, node in zip(named.floats, given[len(named.inputs) :], strict=True):
                    body.values[node] = replace(read_float(body.g, named, name), fake=node.meta["val"])
                results = body.run(returned)
        self.g.assumptions |= body.g.assumptions
        members = set(inside)
        read_outside = [n for n in inside if any(user not in members and user is not last for user in n.users)]
        is_used = any(node in returned for node in read_outside) or any(node not in members for node in returned)
        if results:
            function = self.job.library.define(named, body.g, [param[:2] for param in body.params], results, derived)
            arguments, dtypes = [param[2] for param in body.params], [x.dtype for x in results]
            outputs = call_named(self.g, named, function, arguments, dtypes, derived)
            if own:
                given = [param.fake for _, param, _ in body.params]
                self.job.served.append(symbolic.Served(named, function, self.g.scope.nodes[-1], given))
            self.values.update(zip(returned, operators.standing_for(outputs, fakes), strict=True))
        # The guards count even if no output brings them along, and for what is computed again outside.
        if not is_used or any(node not in returned for node in read_outside):
            for node in filter(_is_check, inside):
                self._compute(node)


def _plain(results: Any) -> Any:
    return list(results) if isinstance(results, list | tuple) else [results]
