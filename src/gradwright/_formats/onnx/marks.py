"""Marks, in the exported graph, where each call of a Function or `gw.op` begins and ends.

The call's operators are traced in place, so its shapes and its conditions on sizes are the model's. Translation then
moves what lies between two marks into the body of a named node.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._capture.signature import Hole, fill
from ..._capture.traces import Trace
from ..._findings.finding import Location
from ..._ir.graph import Aten, Block, Call, Kind, Node, Prim, Region, Value, uses, values_in, walk
from ..._objects.functions import argument_names
from ..._objects.trees import is_sequence, is_table, leaves
from ..._torch_private.onnx import keep_in_graphs, pass_by_shortcuts
from ..exported.replay.calls import Applied, CallSite
from ..exported.replay.empty import guard_against_empty
from ..exported.replay.kernels import FORMS, run_form
from ..exported.replay.memory import Ref
from ..exported.replay.numbers import Held, hold, is_symbolic
from ..exported.replay.replayer import Replayer
from .interpolation import INTERPOLATIONS

DOMAIN = "gradwright"
_FORMS = FORMS | INTERPOLATIONS
_LIBRARY = torch.library.Library("gradwright_onnx", "FRAGMENT")


def _marker(name: str, parameters: str) -> Any:
    """An operator that does nothing, and stays in the graph."""
    _LIBRARY.define(f"{name}({parameters}) -> ()")
    _LIBRARY.impl(name, lambda *_: None, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gradwright_onnx::{name}", lambda *_: None, lib=_LIBRARY)
    op = getattr(torch.ops.gradwright_onnx, name).default
    keep_in_graphs(op)
    return op


MARK = _marker("mark", "Tensor[] tensors, int call")
# Two of these enclose operators that run in any case, and that eager runs only if `taken` is true.
ONLY_IF = _marker("only_if", "Tensor taken, bool opens")


@dataclass(eq=False)
class Named:
    """One call. Its first mark lists the tensors of `inputs` and then those of `floats`, and its second the outputs."""

    name: str
    domain: str
    location: Location
    inputs: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    # The attributes that the body reads.
    floats: list[str] = field(default_factory=list)
    # The IR that it stands for.
    nodes: Sequence[Node] = ()
    # For a Function: its class, its call, and its arguments by name, with a `Hole` for each of `inputs`.
    function: Any = None
    call: Call | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    # The positions of the inputs that are Python numbers in eager.
    numbers: set[int] = field(default_factory=set)

    @property
    def is_kernel(self) -> bool:
        """Whether this is a Function that could not be recorded."""
        return self.call is not None and self.call.programs[0].opaque is not None


def _is_constant(value: Any) -> bool:
    plain = (bool, int, float, str, type(None), torch.dtype)
    return all(map(_is_constant, value)) if is_sequence(value) else type(value) in plain


class _Signature:
    """Sorts the arguments of a call into inputs and attributes."""

    def __init__(self, named: Named) -> None:
        self.named = named
        self.inputs: list[torch.Tensor] = []
        self.floats: list[torch.Tensor] = []

    def add(self, name: str, value: Any) -> Any:
        """`value`, with holes for what has become an input."""
        if _is_constant(value):
            self.named.attributes[name] = value
        elif is_sequence(value):
            return [item if _is_constant(item) else self.add(f"{name}{i}", item) for i, item in enumerate(value)]
        elif is_table(value):
            return {key: self.add(f"{name}_{key}", item) for key, item in value.items()}
        elif isinstance(value, torch.Tensor | Held) or is_symbolic(value):
            self.named.numbers.update(() if isinstance(value, torch.Tensor) else [len(self.inputs)])
            self.named.inputs.append(name)
            self.inputs.append(value if isinstance(value, torch.Tensor) else hold(value).tensor)
            return Hole(len(self.inputs) - 1, Kind.TENSOR)
        return value

    def vary(self, name: str, number: float) -> Held:
        """What the body gets in place of a float."""
        held = hold(number)
        self.named.floats.append(name)
        self.floats.append(held.tensor)
        return held


class Marks:
    """The named calls of one export.

    `style` and `replayer` are for `export_trace`. Unless `general`, bodies have their floats as constants.
    """

    def __init__(self, trace: Trace, general: bool) -> None:
        self.trace, self.general = trace, general
        self.calls: list[Named] = []

    def begin(self, signature: _Signature) -> int:
        self.calls.append(signature.named)
        MARK([*signature.inputs, *signature.floats], len(self.calls) - 1)
        return len(self.calls) - 1

    def style(self, site: CallSite) -> Applied:
        captured, program = self.trace.uses[site.node].captured, site.program
        named = Named(program.name, DOMAIN, program.location, nodes=program.forward.nodes, call=site.node)
        named.function, signature = captured.function, _Signature(named)
        # An alias tells apart the two uses of a tensor that is passed twice, unless forward asks whether it is one.
        asks = any(isinstance(node, Prim) and node.name == "is_same" for node in walk(program.forward))
        inputs = [torch.ops.aten.alias(x) if isinstance(x, torch.Tensor) and not asks else x for x in site.inputs]
        names = argument_names(captured.function, len(captured.template))
        named.arguments = {n: signature.add(n, x) for n, x in zip(names, fill(captured.template, inputs), strict=True)}
        for number, tensor in enumerate(inputs[len(inputs) - len(captured.lifted) :]):
            signature.add(f"outside{number}", tensor)
        constants = {}
        for name, hole in zip(names, captured.template, strict=True):
            if self.general and type(hole) is Hole and type(number := inputs[hole.index]) is float:
                inputs[hole.index] = signature.vary(name, number)
                constants[id(inputs[hole.index])] = number
        index = self.begin(signature)
        applied = replace(site, inputs=inputs).inline()
        outputs = [torch.ops.aten.alias(output) for output in applied.outputs]
        pairs = list(zip(site.overwritten, applied.changed, strict=True))
        returned = dict(zip(program.outputs, outputs, strict=True))
        changed = [returned.get(program.inputs[position], tensor) for position, tensor in pairs]
        MARK([*outputs, *(x for x in changed if not any(x is output for output in outputs))], index)
        return Applied(outputs, changed, [constants.get(id(x), x) for x in applied.residuals or ()])

    def replayer(self, *args: Any, **kwargs: Any) -> Replayer:
        replayer = _RegionReplayer(*args, **kwargs)
        replayer.marks = self
        return replayer


@dataclass(eq=False)
class _RegionReplayer(Replayer):
    marks: Any = None

    def run(self, block: Block, args: Sequence[Any]) -> list[Any]:
        if self.autograd_runs and self.call is None:
            pass_by_shortcuts()
        return super().run(block, args)

    def node(self, node: Node) -> Sequence[Any]:
        results = self._operator(node) if isinstance(node, Aten) else super().node(node)
        guard_against_empty(self, node, results)
        return results

    def _operator(self, node: Aten) -> Sequence[Any]:
        if self.taken is not None:
            ONLY_IF(self.taken.tensor, True)
        results = run_form(self, node, _FORMS) or super().node(node)
        if self.taken is not None:
            ONLY_IF(self.taken.tensor, False)
        return results

    def block(self, block: Block, args: Sequence[Any] = ()) -> list[Any]:
        if not any(node.region for node in block.nodes):
            return super().block(block, args)
        last_read = {value: number for number, node in enumerate(block.nodes) for value in uses(node)}
        last_read.update(dict.fromkeys(values_in(block.results), len(block.nodes)))
        super().block(Block(block.params), args)
        count = 0
        for region, group in itertools.groupby(block.nodes, lambda node: node.region):
            part = Block(nodes=list(group))
            count += len(part.nodes)
            if region is None:
                super().block(part)
            else:
                self._region(region, part, [v for n in part.nodes for v in n.results if last_read.get(v, 0) >= count])
        return [self.read(result) for result in block.results]

    def _contents(self, value: Any) -> Any:
        """Unlike `tensors`, this adds no operator for cutting a gradient."""
        if isinstance(value, list):
            return [self._contents(item) for item in value]
        return self.memory.values(value.place.cell, value.place.views) if isinstance(value, Ref) else value

    def _region(self, region: Region, part: Block, read_later: list[Value]) -> None:
        signature = _Signature(Named(region.name, region.domain, region.location, nodes=part.nodes))
        own = {v for node in walk(part) for v in (*node.results, *(p for block in node.blocks for p in block.params))}
        read = dict.fromkeys(v for node in part.nodes for v in uses(node) if v.kind is Kind.TENSOR)
        for number, value in enumerate(region.inputs):
            signature.add(region.input_names[number], self._contents(self.values[value]))
        for value in read:
            if value not in own and value not in region.inputs and self.values[value] is not None:
                signature.add(value.name or "outside", self._contents(self.values[value]))
        for name, argument in region.attributes.items():
            signature.add(name, self.read(argument))
        for name, value in region.parameters.items():
            if self.marks.general:
                self.values[value] = signature.vary(name, region.attributes[name])
        before, index = self.memory.fork(), self.marks.begin(signature)
        super().block(part)
        # State, and what is overwritten, follow the results.
        outputs = [self._contents(self.values[value]) for value in region.outputs]
        others = [self._contents(self.values[value]) for value in read_later]
        others += [self.memory.values(cell) for cell in self.memory.changed(before)]
        for tensor in leaves(others):
            if isinstance(tensor, torch.Tensor) and not any(tensor is output for output in outputs):
                outputs.append(tensor)
        MARK(outputs, index)
