"""Assembles the ONNX model: its inputs with their guards, its weights, and its outputs."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx.inliner
import torch
from onnx import helper
from torch.export.graph_signature import InputKind

from ..._capture.traces import Example, Trace
from ..._findings.errors import summary
from ..._findings.finding import method_at
from ..._ir.graph import GUARD_PREFIX, Aten, walk
from ..._torch_private import onnx as private
from ..._version import __version__
from ..exported.explicit_state import unwrapped
from ..exported.forward import Target
from ..exported.program import Exported, export_trace, quietly
from ..exported.replay.attempts import unexportable
from . import sizes
from .forward import EngineForward
from .graph import (
    IR_VERSION,
    Graph,
    Lacking,
    Tensor,
    described,
    every_node,
    finished,
    has_float64,
    pruned,
    rename,
    unique,
)
from .marks import Marks, Named
from .named import imports
from .operators import writes
from .orientations import keep_apart
from .symbolic import Served
from .translate import Frame, Job


@dataclass
class Model:
    """An ONNX model and its weights. `proto` lacks the initializers, since a message can't be larger than 2 GB."""

    proto: onnx.ModelProto
    weights: dict[str, torch.Tensor]
    # What the guards on the inputs check, and those of single operators.
    conditions: list[str]
    # The calls whose bodies came from `symbolic`.
    served: list[Served]

    def inlined(self, functions: Iterable[onnx.FunctionProto]) -> "Model":
        """With the bodies of these in place of their nodes."""
        names = [(function.domain, function.name) for function in functions]
        if not names:
            return self
        proto = onnx.inliner.inline_selected_functions(self.proto, names)
        del proto.opset_import[:]
        proto.opset_import.extend(imports(_nodes_of(proto)))
        return replace(self, proto=proto)

    @property
    def adds_float64(self) -> bool:
        """Whether the graph has float64, though no input, output or weight does."""
        declared = [value.type.tensor_type.elem_type for value in (*self.proto.graph.input, *self.proto.graph.output)]
        is_own = onnx.TensorProto.DOUBLE in declared or any(w.dtype is torch.float64 for w in self.weights.values())
        return not is_own and has_float64(_nodes_of(self.proto))


def _nodes_of(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [*proto.graph.node, *(node for function in proto.functions for node in function.node)]


class _Shapes:
    """Words for the symbolic sizes of the inputs."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self.letters: dict[str, str] = {}
        self.sources: dict[str, str] = {}
        for name, tensor in inputs.items():
            for dim, size in enumerate(tensor.shape):
                self.sources.setdefault(str(size), f"{name}.size({dim})")
                for symbol in re.findall(r"\bs\d+", str(size)):
                    self.letters.setdefault(symbol, f"n{len(self.letters) + 1}")

    def dimension(self, size: Any) -> int | str | None:
        text = str(size)
        return int(text) if text.isdigit() else self.letters.get(text)

    def spelled(self, expression: Any) -> str:
        if expression.is_Relational:
            return f"{self.spelled(expression.lhs)} {expression.rel_op} {self.spelled(expression.rhs)}"
        return re.sub(r"\bs\d+", lambda match: self.sources.get(match[0], match[0]), str(expression))


def _no_symbol(symbol: Any) -> Tensor:
    raise Lacking("a size can't be worked out from the shapes of the inputs")


def _input_guards(
    program: torch.export.ExportedProgram, main: Graph, inputs: dict[str, Tensor], shapes: _Shapes
) -> tuple[Graph, list[str]]:
    """ONNX Runtime checks ranks, dtypes and fixed sizes. It doesn't check that sizes of one name are equal."""
    g, conditions = Graph(lambda g, number: sizes.compute(g, private.formula(number), _no_symbol), "_check"), []
    g.guard_names = main.guard_names
    given = {name: Tensor(g, name, tensor.dtype, tensor.fake) for name, tensor in inputs.items()}
    dims = [
        (name, x, dim, size) for name, x in given.items() for dim, size in enumerate(x.shape) if not str(size).isdigit()
    ]
    for _, tensor, dim, size in dims:
        if private.formula(size).is_Symbol:
            g.scope.known.setdefault(private.formula(size), lambda tensor=tensor, dim=dim: tensor.size(dim))  # type: ignore[misc]
    for name, tensor, dim, size in dims:
        if (other := shapes.spelled(private.formula(size))) != f"{name}.size({dim})":
            g.require(tensor.size(dim).eq(size), f"{GUARD_PREFIX}{name}.size({dim}) == {other}")
    for condition in private.size_guards(program):
        # Those on other symbols are about values, and the graph checks them where it has those.
        if all(symbol in g.scope.known for symbol in condition.free_symbols):
            conditions.append(shapes.spelled(condition))
            g.require(sizes.compute(g, condition, _no_symbol), GUARD_PREFIX + conditions[-1])
    return g, conditions


def _functional(exported: Exported) -> Exported:
    """The model's own writes are gone already. Those that are left lie in PyTorch's operators and their derivatives."""
    graphs = [module.graph for module in exported.program.graph_module.modules() if hasattr(module, "graph")]
    if not any(writes(node.target) for graph in graphs for node in graph.nodes):
        return exported
    return replace(exported, program=private.without_writes(exported.program))


def export(model: Any, trace: Trace, example: Example, target: Target, marks: Marks) -> Exported:
    """Raises `Unsupported`."""
    recurrent = any(isinstance(node, Aten) and node.name in ("lstm", "gru") for node in walk(trace.block))
    with private.any_length() if recurrent and not target.vjp else contextlib.nullcontext():
        exported = export_trace(
            model, trace, example, marks.style, replace(target, replayer=marks.replayer), EngineForward
        )
    try:
        with quietly():
            return _functional(exported)
    except Exception as error:
        raise unexportable(f"torch.export fails ({summary(error)})", method_at(unwrapped(model)[0])) from error


def build(exported: Exported, calls: Sequence[Named], own_bodies: frozenset[Any], inline: bool = False) -> Model:
    """With `inline`, only the Functions in `own_bodies` become named nodes. Raises `Lacking`."""
    program, job = exported.program, Job(calls, own_bodies, inline)
    nodes, taken = list(program.graph.nodes), set[str]()
    frame = Frame(job, Graph(lambda g, number: frame.evaluate(g, number)), nodes)
    g, inputs, weights, by_tensor = frame.g, {}, {}, dict[int, str]()
    placeholders = list(zip(nodes, program.graph_signature.input_specs, strict=False))
    for node, spec in placeholders:
        if spec.kind is InputKind.USER_INPUT and isinstance(fake := node.meta["val"], torch.Tensor):
            tensor = frame.values[node] = Tensor(g, g.fresh(fake.dtype).name, fake.dtype, fake)
            inputs[unique(node.name, taken)] = tensor
            sizes.note_sizes(tensor)
    names = [unique(name, taken) for name in exported.outputs]
    for node, spec in placeholders:
        if spec.kind is not InputKind.USER_INPUT:
            stored: Any = {**program.constants, **program.state_dict}[str(spec.target)] if node.users else None
            if spec.kind is InputKind.CONSTANT_TENSOR:
                job.constants[node] = stored
            elif stored is not None:
                name = by_tensor.setdefault(id(stored), unique(str(spec.target), taken))
                weights[name], frame.values[node] = stored, Tensor(g, name, stored.dtype, node.meta["val"])
    with private.resumed(program):
        results = frame.run(list(nodes[-1].args[0]))
        shapes = _Shapes(inputs)
        checks, conditions = _input_guards(program, g, inputs, shapes)
    if any(tensor.dtype is torch.bfloat16 for tensor in (*inputs.values(), *results)):
        raise Lacking("an input or output is bfloat16, which ONNX Runtime can't exchange with NumPy")
    # The guards come first, or an operator would fail on a wrong size with an error of its own.
    passed = {x.name: checks.checked(Tensor(checks, name, x.dtype)).name for name, x in inputs.items()}
    g.scope.checks += [Tensor(g, check.name, check.dtype) for check in checks.scope.checks]
    body = finished(g, results, names)
    rename(body, passed)
    if inline:
        keep_apart(body, weights, taken)
    body = pruned([*checks.scope.nodes, *body], names)
    read = {name for node in every_node(body) for name in node.input}

    def declared(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
        return described(Tensor(g, name, tensor.dtype), [shapes.dimension(size) for size in tensor.shape])

    graph = helper.make_graph(
        body, "model", list(map(declared, inputs, inputs.values())), list(map(declared, names, results))
    )
    functions = job.library.used_by(body)
    proto = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=imports([*body, *(node for function in functions for node in function.node)]),
        functions=functions,
        producer_name="gradwright",
        producer_version=__version__,
    )
    used = {name: tensor for name, tensor in weights.items() if name in read}
    return Model(proto, used, [*conditions, *g.assumptions], job.served)
